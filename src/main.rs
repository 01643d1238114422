//! The process around the command line: signals and the exit status.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gperplexity::cli::{self, Status};

/// How long an interrupted command has to write its partial result.
const GRACE: Duration = Duration::from_secs(10);
/// The same after a second signal. `timeout` and some launchers send two at once.
const SECOND_GRACE: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    let interrupted = Arc::new(AtomicBool::new(false));
    stop_on_interrupt(interrupted.clone());
    explain_bus_errors();
    // SAFETY: no handler is involved. A limit on the size of files then fails a write, as a full disk does.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    // Rust ignores SIGPIPE, so a closed pipe is a failed write, and ends the command as any other does.
    ExitCode::from(cli::run(&arguments, interrupted))
}

/// The first Ctrl-C or SIGTERM asks the work to stop. A second, or work that is blocked, ends the process.
fn stop_on_interrupt(interrupted: Arc<AtomicBool>) {
    let mut next_wait = GRACE;
    let handler = move || {
        interrupted.store(true, Ordering::Relaxed);
        let wait = std::mem::replace(&mut next_wait, SECOND_GRACE);
        std::thread::spawn(move || {
            std::thread::sleep(wait);
            // SAFETY: `_exit` runs no destructors, which other threads' work could still need.
            unsafe { libc::_exit(Status::Interrupted as i32) }
        });
    };
    // Without a handler the signals still end the process.
    let _ = ctrlc::set_handler(handler);
}

/// Touching a mapped page that is no longer in its file raises SIGBUS.
fn explain_bus_errors() {
    extern "C" fn handler(_signal: i32) {
        const MESSAGE: &[u8] = b"\nerror: a model file was cut short, or its disk failed, during the run\n";
        // SAFETY: both calls are allowed in a signal handler, and the message is static.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(Status::Error as i32)
        }
    }
    // SAFETY: the handler has the signature that `signal` expects, and never returns.
    unsafe { libc::signal(libc::SIGBUS, handler as *const () as libc::sighandler_t) };
}
