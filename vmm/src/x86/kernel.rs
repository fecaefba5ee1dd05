//! Checks and loads kernel images: ELF, ELF with a PVH entry point, and bzImage.
//!
//! The loader crate copies an image in, but its errors do not tell a short file from a small
//! machine, and it takes any architecture. So the headers are checked here first.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use linux_loader::bootparam::{XLF_KERNEL_64, setup_header};
use linux_loader::elf::{ELFCLASS64, EM_X86_64, ET_EXEC, Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use vm_memory::{ByteValued, GuestAddress};

use super::layout::{HIGH_MEMORY, MMIO_GAP};
use crate::memory::Memory;

const SETUP_HEADER_OFFSET: u64 = 0x1f1;
/// The first version of the boot protocol that says whether there is a 64-bit entry point.
const OLDEST_BOOT_PROTOCOL: u16 = 0x020c;
const BZIMAGE_ENTRY_OFFSET: u64 = 0x200;

/// The reasons why a file cannot be booted as a kernel.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the file cannot be read: {0}")]
    Read(#[from] io::Error),
    #[error("the file has {actual} bytes, but needs at least {needed}, so it is truncated")]
    Truncated { actual: u64, needed: u64 },
    #[error("the kernel is built for {0}, but this machine is x86-64")]
    Architecture(String),
    #[error(
        "the file is neither an ELF vmlinux nor a bzImage; if it is compressed, unpack it first"
    )]
    Format,
    #[error("the image is an ELF file but no kernel: {0}")]
    NotAKernel(&'static str),
    #[error("the file is damaged: {0}")]
    Damaged(linux_loader::loader::Error),
}

/// A kernel image whose headers have been checked.
pub struct Image<'a> {
    file: &'a File,
    /// The first address above everything that the kernel occupies while it starts.
    pub end: u64,
    /// The guest addresses that loading the image writes to, with next to no gaps.
    pub filled: Range<u64>,
    setup: Option<setup_header>,
}

/// The boot protocol by which a loaded kernel is started.
pub enum Protocol {
    /// The kernel starts in long mode, with a zero page that is built on this header.
    Linux(setup_header),
    /// The kernel starts in protected mode, with a start-info structure.
    Pvh,
}

impl<'a> Image<'a> {
    /// Recognises the image's format by its magic number, and checks its headers.
    pub fn inspect(file: &'a File) -> Result<Self, Error> {
        let mut start = [0; 0x206];
        let len = file.read_at(&mut start, 0)?;
        let has = |offset: usize, magic: &[u8]| start[offset..].starts_with(magic);
        if has(0, b"\x7fELF") {
            Self::inspect_elf(file)
        } else if has(0x202, b"HdrS") {
            Self::inspect_bzimage(file)
        } else if has(0x38, b"ARM\x64") {
            Err(Error::Architecture("AArch64".into()))
        } else if has(0x38, b"RSC\x05") {
            Err(Error::Architecture("RISC-V".into()))
        } else if len < start.len() && (len < 4 || has(0, b"MZ")) {
            Err(Error::Truncated { actual: len as u64, needed: start.len() as u64 })
        } else {
            Err(Error::Format)
        }
    }

    fn inspect_elf(file: &'a File) -> Result<Self, Error> {
        let header: Elf64_Ehdr = read(file, 0)?;
        if header.e_machine != EM_X86_64 || header.e_ident[4] != ELFCLASS64 {
            return Err(Error::Architecture(match header.e_machine {
                3 | EM_X86_64 => "32-bit x86".into(),
                183 => "AArch64".into(),
                243 => "RISC-V".into(),
                other => format!("ELF machine {other}"),
            }));
        }
        if header.e_type != ET_EXEC {
            return Err(Error::NotAKernel("the file has no fixed load address"));
        }
        let mut end = 0;
        let mut filled = Range { start: u64::MAX, end: 0 };
        for index in 0..u64::from(header.e_phnum) {
            let offset = header.e_phoff.saturating_add(index * size_of::<Elf64_Phdr>() as u64);
            let segment: Elf64_Phdr = read(file, offset)?;
            require_len(file, segment.p_offset.saturating_add(segment.p_filesz))?;
            let size = segment.p_memsz.max(segment.p_filesz);
            if segment.p_type == PT_LOAD && size > 0 {
                end = end.max(segment.p_paddr.saturating_add(size));
                if segment.p_paddr < HIGH_MEMORY || end > MMIO_GAP.start {
                    return Err(Error::NotAKernel(
                        "a segment does not load between 1 MiB and 3 GiB",
                    ));
                }
                filled.start = filled.start.min(segment.p_paddr);
                filled.end = filled.end.max(segment.p_paddr + segment.p_filesz);
            }
        }
        if end == 0 {
            return Err(Error::NotAKernel("the file has nothing to load"));
        }
        Ok(Self { file, end, filled, setup: None })
    }

    fn inspect_bzimage(file: &'a File) -> Result<Self, Error> {
        let header: setup_header = read(file, SETUP_HEADER_OFFSET)?;
        if header.version < OLDEST_BOOT_PROTOCOL || header.xloadflags & XLF_KERNEL_64 == 0 {
            return Err(Error::Architecture("32-bit x86".into()));
        }
        let setup_sectors = if header.setup_sects == 0 { 4 } else { u64::from(header.setup_sects) };
        let len = require_len(file, (setup_sectors + 1) * 512 + u64::from(header.syssize) * 16)?;
        // A bzImage unpacks itself at its preferred address.
        let unpacked_end =
            header.pref_address.max(HIGH_MEMORY).saturating_add(header.init_size.into());
        let filled = HIGH_MEMORY..HIGH_MEMORY + len;
        Ok(Self { file, end: unpacked_end.max(filled.end), filled, setup: Some(header) })
    }

    /// Copies the kernel into `memory`, which reaches `self.end`, and returns its entry point.
    pub fn load(mut self, memory: &Memory) -> Result<(u64, Protocol), Error> {
        if let Some(header) = self.setup {
            let address = Some(GuestAddress(HIGH_MEMORY));
            BzImage::load(&**memory, address, &mut self.file, None).map_err(Error::Damaged)?;
            return Ok((HIGH_MEMORY + BZIMAGE_ENTRY_OFFSET, Protocol::Linux(header)));
        }
        let loaded = Elf::load(&**memory, None, &mut self.file, None).map_err(Error::Damaged)?;
        let (entry, protocol) = match loaded.pvh_boot_cap {
            PvhBootCapability::PvhEntryPresent(entry) => (entry.0, Protocol::Pvh),
            _ => (loaded.kernel_load.0, Protocol::Linux(setup_header::default())),
        };
        if !(HIGH_MEMORY..self.end).contains(&entry) {
            return Err(Error::NotAKernel("the entry point lies outside the loaded segments"));
        }
        Ok((entry, protocol))
    }
}

fn require_len(file: &File, needed: u64) -> Result<u64, Error> {
    let actual = file.metadata()?.len();
    if actual < needed { Err(Error::Truncated { actual, needed }) } else { Ok(actual) }
}

fn read<T: ByteValued + Default>(file: &File, offset: u64) -> Result<T, Error> {
    require_len(file, offset.saturating_add(size_of::<T>() as u64))?;
    let mut value = T::default();
    file.read_exact_at(value.as_mut_slice(), offset)?;
    Ok(value)
}

/// Tests of kernel loading, and a sample image that the boot tests share.
#[cfg(test)]
pub mod tests {
    use std::io::Write;

    use proptest::prelude::*;
    use vm_memory::Bytes;

    use super::*;

    use crate::memory::{self, MIB};
    use crate::testing::seeded;
    use crate::x86::layout;

    const CODE: &[u8; 16] = b"sixteen bytes...";

    /// Returns a tiny ELF kernel that loads at 2 MiB.
    pub fn elf() -> Vec<u8> {
        let header = Elf64_Ehdr {
            e_ident: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
            e_type: ET_EXEC,
            e_machine: EM_X86_64,
            e_entry: 2 * MIB,
            e_phoff: 64,
            e_phentsize: 56,
            e_phnum: 1,
            ..Default::default()
        };
        let segment = Elf64_Phdr {
            p_type: PT_LOAD,
            p_offset: 120,
            p_paddr: 2 * MIB,
            p_filesz: 16,
            p_memsz: MIB,
            ..Default::default()
        };
        [header.as_slice(), segment.as_slice(), CODE].concat()
    }

    fn bzimage() -> Vec<u8> {
        let header = setup_header {
            setup_sects: 1,
            syssize: 0x21,
            header: u32::from_le_bytes(*b"HdrS"),
            version: 0x020f,
            loadflags: 1,
            xloadflags: 1,
            pref_address: 2 * MIB,
            init_size: 1 << 20,
            ..Default::default()
        };
        let mut image = [b"MZ".as_slice(), &[0; 0x1ef], header.as_slice()].concat();
        image.resize(0x600, 0);
        [&image[..], CODE].concat()
    }

    /// Returns a temporary file that holds `bytes`.
    pub fn file(bytes: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        file
    }

    /// Loads an image, and returns the bytes at its entry point.
    fn load(bytes: &[u8]) -> Result<[u8; 16], Error> {
        let file = file(bytes);
        let image = Image::inspect(&file)?;
        let size = image.end.min(MMIO_GAP.start).next_multiple_of(MIB) + MIB;
        let memory = memory::for_tests(&layout::ram(size));
        let (entry, _) = image.load(&memory)?;
        Ok(memory.read_obj(GuestAddress(entry)).unwrap())
    }

    #[test]
    fn whole_images_load_and_every_shorter_one_is_called_truncated() {
        for image in [elf(), bzimage()] {
            assert_eq!(&load(&image).unwrap(), CODE);
            for len in 0..image.len() {
                assert!(matches!(load(&image[..len]), Err(Error::Truncated { .. })), "{len}");
            }
        }
    }

    #[test]
    fn other_architectures_and_formats_are_named() {
        let changed = |mut image: Vec<u8>, offset: usize, bytes: &[u8]| {
            image[offset..offset + bytes.len()].copy_from_slice(bytes);
            load(&image).unwrap_err().to_string()
        };
        assert!(changed(elf(), 18, &[183]).contains("AArch64"));
        assert!(changed(elf(), 16, &[3]).contains("no kernel"));
        assert!(changed(bzimage(), 0x236, &[0]).contains("32-bit x86"));
        assert!(changed(vec![0; 4096], 0x38, b"ARM\x64").contains("AArch64"));
        assert!(changed(vec![0; 4096], 0, b"\x1f\x8b").contains("unpack it first"));
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn a_corrupt_header_gives_an_error_or_an_entry_point_in_memory(
            is_elf: bool, damage in prop::collection::vec((0usize..120, any::<u8>()), 1..6),
        ) {
            let (mut image, header) = if is_elf { (elf(), 0) } else { (bzimage(), 0x1f1) };
            for (offset, byte) in damage {
                image[header + offset] = byte;
            }
            // `load` itself reads at the entry point.
            if let Err(error) = load(&image) {
                prop_assert!(!matches!(error, Error::Read(_)), "{}", error);
            }
        }
    }
}
