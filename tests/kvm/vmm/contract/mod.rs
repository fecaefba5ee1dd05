//! The API as a contract: with its OpenAPI description, and with Firecracker.

mod corpus;
mod differential;
mod openapi;
mod schema;
mod session;
