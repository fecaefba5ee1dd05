#![no_main]
bellglass_fuzz::target!(dns_sni);
