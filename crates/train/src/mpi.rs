//! The ranks that `mpirun` started.

use anekit_base::Result;

use crate::peers::{Alone, Peers};

/// This process's rank and the number of ranks, as Open MPI's or MPICH's launcher gives them.
fn launched() -> Option<(usize, usize)> {
    let number = |name: String| std::env::var(name).ok()?.parse().ok();
    ["OMPI_COMM_WORLD", "PMI"]
        .into_iter()
        .find_map(|prefix| Some((number(format!("{prefix}_RANK"))?, number(format!("{prefix}_SIZE"))?)))
}

/// This process's rank under `mpirun`, and otherwise 0. Only rank 0 writes files and gets events.
pub fn rank() -> usize {
    launched().map_or(0, |(rank, _)| rank)
}

/// Does `work` on every rank. If it fails on one, all give that error.
pub(crate) fn together<T>(work: impl FnOnce(&dyn Peers) -> Result<T>) -> Result<T> {
    match launched() {
        None | Some((_, ..=1)) => work(&Alone),
        #[cfg(feature = "mpi")]
        Some((_, count)) => world::together(count, work),
        #[cfg(not(feature = "mpi"))]
        Some((_, count)) => Err(anekit_base::Error::unsupported(
            format!("this is one of {count} ranks, but anekit was built without MPI"),
            "build it with `--features mpi`, or start it without mpirun",
        )),
    }
}

#[cfg(feature = "mpi")]
mod world {
    use std::sync::OnceLock;

    use anekit_base::{Error, ErrorKind, Result};
    use mpi::Threading;
    use mpi::collective::SystemOperation;
    use mpi::environment::Universe;
    use mpi::traits::{Communicator, CommunicatorCollectives, Root};

    use crate::peers::Peers;

    /// Values in one message, which bounds the copy that is sent.
    const PIECE: usize = 1 << 22;
    /// An error's kind travels as its place here.
    const KINDS: [ErrorKind; 9] = {
        use ErrorKind::*;
        [Internal, InvalidInput, Unsupported, Refused, Overflow, Device, Timeout, Network, System]
    };

    pub fn together<T>(count: usize, work: impl FnOnce(&dyn Peers) -> Result<T>) -> Result<T> {
        let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).ok_or_else(|| {
            Error::unsupported(
                "MPI can be started only once in a process",
                "give each run processes of its own",
            )
        })?;
        let world = World { universe, failure: OnceLock::new() };
        if world.count() != count {
            return Err(Error::invalid(
                format!("mpirun started {count} ranks, but the MPI library sees {}", world.count()),
                "use the mpirun of the MPI library that anekit was built with",
            ));
        }
        let outcome = work(&world);
        world.roll_call(outcome.as_ref().err())?;
        outcome
    }

    struct World {
        universe: Universe,
        failure: OnceLock<Error>,
    }

    impl World {
        /// Comes before each exchange, and once at the end. So a rank that has failed meets the others
        /// wherever they are, and none waits for values that will never come.
        fn roll_call(&self, own: Option<&Error>) -> Result<()> {
            if let Some(failure) = self.failure.get() {
                return Err(failure.clone());
            }
            let (world, mut first) = (self.universe.world(), 0);
            let answer = if own.is_some() { world.rank() } else { world.size() };
            world.all_reduce_into(&answer, &mut first, SystemOperation::min());
            if first == world.size() {
                return Ok(());
            }
            let mut message = own.map(encode).unwrap_or_default();
            let (sender, mut length) = (world.process_at_rank(first), message.len());
            sender.broadcast_into(&mut length);
            message.resize(length, 0);
            sender.broadcast_into(&mut message[..]);
            let error =
                if first == 0 { decode(&message) } else { decode(&message).within(format!("rank {first}")) };
            Err(self.failure.get_or_init(|| error).clone())
        }

        fn reduce(&self, values: &mut [f32], operation: SystemOperation) -> Result<()> {
            self.roll_call(None)?;
            let mut sent = Vec::new();
            for piece in values.chunks_mut(PIECE) {
                piece.clone_into(&mut sent);
                self.universe.world().all_reduce_into(&sent[..], piece, operation);
            }
            Ok(())
        }
    }

    impl Peers for World {
        fn rank(&self) -> usize {
            self.universe.world().rank() as usize
        }

        fn count(&self) -> usize {
            self.universe.world().size() as usize
        }

        fn sum(&self, values: &mut [f32]) -> Result<()> {
            self.reduce(values, SystemOperation::sum())
        }

        fn max(&self, values: &mut [f32]) -> Result<()> {
            self.reduce(values, SystemOperation::max())
        }
    }

    impl Drop for World {
        fn drop(&mut self) {
            // Leaving MPI in order would wait for the others, who are waiting for this rank.
            if std::thread::panicking() {
                self.universe.world().abort(1);
            }
        }
    }

    fn encode(error: &Error) -> Vec<u8> {
        let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
        serde_json::json!([kind, error.cause(), error.remedy()]).to_string().into_bytes()
    }

    fn decode(message: &[u8]) -> Error {
        match serde_json::from_slice::<(usize, String, String)>(message) {
            Ok((kind, cause, remedy)) if kind < KINDS.len() => Error::new(KINDS[kind], cause, remedy),
            _ => Error::internal("the failure cannot be read"),
        }
    }
}
