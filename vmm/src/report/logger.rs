//! The backend of the `log` crate, which writes lines in Firecracker's layout: `time
//! [id:thread:LEVEL:file:line] message`.

use std::cell::Cell;
use std::fmt::{self, Write};
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use log::{LevelFilter, Record};

use super::{COUNTERS, Sink};
use crate::bus::lock;
use crate::config;

/// Longer lines are cut, so that each reaches a pipe in one piece.
const MAX_LINE_LEN: usize = 2048;

thread_local! {
    /// Whether this thread holds the logger's lock, which a signal handler must then not wait for.
    static WRITING: Cell<bool> = const { Cell::new(false) };
    static THREAD_NAME: Cell<&'static str> = const { Cell::new("main") };
}

static LOGGER: Logger = Logger(Mutex::new(Settings {
    sink: Sink::STDOUT,
    id: String::new(),
    utc_offset: 0,
    show_level: false,
    show_origin: false,
    module: None,
}));

static HAS_OWN_FILE: AtomicBool = AtomicBool::new(false);

struct Logger(Mutex<Settings>);

struct Settings {
    sink: Sink,
    id: String,
    /// The seconds that local time is ahead of UTC.
    utc_offset: i64,
    show_level: bool,
    show_origin: bool,
    module: Option<String>,
}

/// Installs the logger, which writes to standard output at level `Info` until it is configured.
pub fn start(id: &str, utc_offset: i64) {
    let mut settings = lock(&LOGGER.0);
    settings.id = id.to_owned();
    settings.utc_offset = utc_offset;
    log::set_logger(&LOGGER).expect("the logger is started once");
    log::set_max_level(LevelFilter::Info);
}

/// Returns whether the log goes to a file rather than to standard output.
pub fn has_own_file() -> bool {
    HAS_OWN_FILE.load(Ordering::Relaxed)
}

/// Sets the name that the calling thread has in log lines.
pub fn name_this_thread(name: String) {
    THREAD_NAME.set(name.leak());
}

/// Changes what `config` names and keeps the rest.
pub fn configure(config: &config::Logger) -> io::Result<()> {
    let sink = config.log_path.as_deref().map(Sink::open).transpose()?;
    let mut settings = lock(&LOGGER.0);
    if let Some(sink) = sink {
        settings.sink = sink;
        HAS_OWN_FILE.store(true, Ordering::Relaxed);
    }
    if let Some(level) = config.level {
        log::set_max_level(level.into());
    }
    settings.show_level = config.show_level.unwrap_or(settings.show_level);
    settings.show_origin = config.show_log_origin.unwrap_or(settings.show_origin);
    settings.module = config.module.clone().or(settings.module.take());
    Ok(())
}

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        // Libraries would log what a guest does wrong without a throttle.
        if !record.target().starts_with(env!("CARGO_CRATE_NAME")) || WRITING.replace(true) {
            return;
        }
        let mut settings = lock(&self.0);
        if settings.module.as_ref().is_none_or(|module| record.target().starts_with(module)) {
            let mut line = LineBuffer::default();
            // An error only means that the line was cut.
            let _ = settings.format(&mut line, record, SystemTime::now());
            if !settings.sink.write_line(line.finish()) {
                COUNTERS.logger.missed_log_count.increment();
            }
        }
        drop(settings);
        WRITING.set(false);
    }

    fn flush(&self) {}
}

impl Settings {
    fn format(&self, line: &mut LineBuffer, record: &Record, time: SystemTime) -> fmt::Result {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let seconds = since_epoch.as_secs().saturating_add_signed(self.utc_offset);
        let (year, month, day) = civil_date(seconds / 86_400);
        let hour = seconds / 3600 % 24;
        let minute = seconds / 60 % 60;
        let second = seconds % 60;
        write!(line, "{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}")?;
        write!(line, ".{:09} [{}:{}", since_epoch.subsec_nanos(), self.id, THREAD_NAME.get())?;
        if self.show_level {
            write!(line, ":{}", record.level())?;
        }
        if self.show_origin {
            write!(line, ":{}:{}", record.file().unwrap_or("?"), record.line().unwrap_or(0))?;
        }
        write!(line, "] {}", record.args())
    }
}

/// Returns the Gregorian year, month and day that come `days` after 1970-01-01.
fn civil_date(mut days: u64) -> (u64, u64, u64) {
    let mut year = 1970u64;
    let mut month = 1;
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let in_year = 365 + u64::from(leap);
        if days >= in_year {
            year += 1;
            days -= in_year;
            continue;
        }
        for in_month in [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
            if days < in_month {
                break;
            }
            month += 1;
            days -= in_month;
        }
        return (year, month, days + 1);
    }
}

/// A buffer for one log line, on the stack. Control characters are escaped, so no message can forge
/// another line or drive a terminal.
pub struct LineBuffer {
    bytes: [u8; MAX_LINE_LEN],
    len: usize,
}

impl Default for LineBuffer {
    fn default() -> Self {
        Self { bytes: [0; MAX_LINE_LEN], len: 0 }
    }
}

impl LineBuffer {
    /// Ends the line with a newline, and returns its bytes.
    pub fn finish(&mut self) -> &[u8] {
        self.bytes[self.len] = b'\n';
        &self.bytes[..=self.len]
    }

    fn push(&mut self, character: char) -> fmt::Result {
        let end = self.len + character.len_utf8();
        if end >= MAX_LINE_LEN {
            return Err(fmt::Error);
        }
        character.encode_utf8(&mut self.bytes[self.len..]);
        self.len = end;
        Ok(())
    }
}

impl Write for LineBuffer {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|character| {
            if character.is_control() {
                character.escape_default().try_for_each(|part| self.push(part))
            } else {
                self.push(character)
            }
        })
    }
}

/// A limit on one log statement, which lets a few lines through in each period.
pub struct Throttle(Mutex<Option<(Instant, u32)>>);

impl Throttle {
    const LINES: u32 = 5;
    const PERIOD: Duration = Duration::from_secs(10);

    /// Creates a throttle that has let no line through yet.
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Returns whether a line may be logged now, and counts it either way.
    pub fn allows(&self, now: Instant) -> bool {
        let mut window = lock(&self.0);
        window.take_if(|(start, _)| now >= *start + Self::PERIOD);
        let (_, lines) = window.get_or_insert((now, 0));
        if *lines >= Self::LINES {
            COUNTERS.logger.rate_limited_log_count.increment();
            return false;
        }
        *lines += 1;
        true
    }
}

/// Logs a warning through a [`Throttle`]. Use it for anything that a guest can cause as often as it
/// likes.
macro_rules! throttled {
    ($($message:tt)+) => {{
        static THROTTLE: $crate::report::logger::Throttle = $crate::report::logger::Throttle::new();
        if THROTTLE.allows(std::time::Instant::now()) {
            log::warn!($($message)+);
        }
    }};
}
pub(crate) use throttled;

#[cfg(test)]
mod tests {
    use super::*;

    fn formatted(message: &str) -> String {
        let settings = Settings {
            sink: Sink::STDOUT,
            id: "vm-1".into(),
            utc_offset: 3600,
            show_level: true,
            show_origin: true,
            module: None,
        };
        let time = SystemTime::UNIX_EPOCH + Duration::new(1_709_249_399, 42);
        let mut line = LineBuffer::default();
        let mut record = Record::builder();
        record.level(log::Level::Warn).file(Some("a.rs")).line(Some(7));
        let _ = settings.format(&mut line, &record.args(format_args!("{message}")).build(), time);
        String::from_utf8(line.finish().to_vec()).unwrap()
    }

    #[test]
    fn a_line_has_local_time_and_its_origin() {
        assert_eq!(formatted("hi"), "2024-03-01T00:29:59.000000042 [vm-1:main:WARN:a.rs:7] hi\n");
    }

    #[test]
    fn control_characters_are_escaped() {
        assert!(formatted("a\nb\x1b[2J").ends_with("] a\\nb\\u{1b}[2J\n"));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let long = formatted(&"é".repeat(5000));
        assert!(long.len() <= MAX_LINE_LEN);
        assert!(long.ends_with("é\n"));
    }

    #[test]
    fn dates_cross_leap_days_and_years() {
        assert_eq!(civil_date(0), (1970, 1, 1));
        assert_eq!(civil_date(11_016), (2000, 2, 29));
        assert_eq!(civil_date(20_088), (2024, 12, 31));
        assert_eq!(civil_date(47_541), (2100, 3, 1));
    }

    #[test]
    fn a_flood_is_throttled_until_the_next_period() {
        let throttle = Throttle::new();
        let now = Instant::now();
        assert_eq!((0..1000).filter(|_| throttle.allows(now)).count(), 5);
        assert!(throttle.allows(now + Throttle::PERIOD));
    }
}
