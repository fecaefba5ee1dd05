#![no_main]
bellglass_fuzz::target!(terminal);
