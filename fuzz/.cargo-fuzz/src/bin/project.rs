#![no_main]
bellglass_fuzz::target!(project);
