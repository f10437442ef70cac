//! The `rdmarpc` command.

mod check;
mod devices;
mod info;
mod library;
mod ping;
mod procedures;
mod prometheus;
mod run;
mod stat;
mod stats_page;
mod text;
mod trace;

use clap::Command;
use std::io;
use std::process::ExitCode;

/// An error is one line for the user.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn command() -> Command {
    Command::new("rdmarpc")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Run ONC RPC programs over RDMA and shared memory, and see that they do")
        .after_help("The manual pages are rdmarpc(1) and rdmarpc(7).")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            run::command(),
            info::command(),
            ping::command(),
            check::command(),
            stat::command(),
            trace::command(),
        ])
}

fn main() -> ExitCode {
    let outcome = match command().get_matches().subcommand() {
        Some(("run", arguments)) => run::main(arguments),
        Some(("info", arguments)) => info::main(arguments),
        Some(("ping", arguments)) => ping::main(arguments),
        Some(("check", arguments)) => check::main(arguments),
        Some(("stat", arguments)) => stat::main(arguments),
        Some(("trace", arguments)) => trace::main(arguments),
        _ => unreachable!("clap requires one of them"),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("rdmarpc: {}", rdmarpc::tool::printable(&error.to_string()));
    ExitCode::from(error.downcast_ref::<run::NotStarted>().map_or(1, run::NotStarted::status))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_options_are_consistent() {
        super::command().debug_assert();
    }
}
