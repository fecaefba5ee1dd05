"""The service that runs cells in a sandbox, for E2B's `run_code`."""
