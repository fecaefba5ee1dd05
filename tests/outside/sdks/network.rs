//! Projects' secrets, header rules and network updates.

use super::{against_a_daemon, node, python};

tests![long:
    the_network_api_of_the_python_sdk_works => 400,
    the_network_api_of_the_javascript_sdk_works => 300,
];

fn the_network_api_of_the_python_sdk_works() {
    against_a_daemon(python(&["network"]));
}

fn the_network_api_of_the_javascript_sdk_works() {
    against_a_daemon(node("network.js"));
}
