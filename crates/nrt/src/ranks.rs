//! The job that a core belongs to, and collectives outside any model.

use std::sync::Arc;

use opentrn_collectives::{Call, ErrorKind, Fabric, Kind};
use opentrn_isa::Chip;
use opentrn_num::Element;
use opentrn_num::simd::{Level, Simd};
use opentrn_runtime::Rank;
use opentrn_runtime::settings::Settings;

use crate::handles::Object;
use crate::lock;
use crate::session::Session;
use crate::status::{Failure, Result, Status, ensure, of_setting};
use crate::storage::Span;

const ROOT: &str = "NEURON_RT_ROOT_COMM_ID";

impl From<opentrn_collectives::Error> for Failure {
    fn from(error: opentrn_collectives::Error) -> Failure {
        let status = match error.kind {
            ErrorKind::Input => Status::Invalid,
            ErrorKind::Unsupported => Status::Failure,
            ErrorKind::Timeout => Status::Timeout,
            ErrorKind::Program | ErrorKind::Peer => Status::CollectiveStuck,
        };
        status.because(error)
    }
}

impl Session {
    /// The core's global communicator. The first call makes it with these numbers, and waits for
    /// the other ranks.
    fn world(&self, core: usize, rank: u32, ranks: u32) -> Result<Arc<Rank>> {
        ensure!(
            rank < ranks,
            Invalid,
            "there is no rank {rank} among {ranks}"
        );
        let mut world = lock(&self.cores[core].world);
        if let Some(world) = &*world {
            return Ok(world.clone());
        }
        // A framework may learn where rank 0 listens only after `nrt_init`.
        let Settings {
            job,
            root,
            job_token,
            ..
        } = Settings::from_environment().map_err(of_setting)?;
        let transport = match &root {
            _ if ranks == 1 => opentrn_collectives::transport::threads::connect(1)
                .next()
                .expect("there is one"),
            Some(root) => {
                let secret = opentrn_runtime::job_secret(&job_token).map_err(of_setting)?;
                opentrn_collectives::transport::tcp::join(root, &secret, rank, ranks, job.timeout)?
            }
            None => {
                return Err(Status::Invalid.because(format_args!(
                    "set {ROOT} to a HOST:PORT where rank 0 can listen"
                )));
            }
        };
        Ok(world
            .insert(Arc::new(
                opentrn_collectives::Communicator::new(transport, job).into(),
            ))
            .clone())
    }

    /// As `world`, for calls whose numbers are the global ones.
    pub fn whole_job(&self, core: usize, rank: u32, ranks: u32) -> Result<Arc<Rank>> {
        let world = self.world(core, rank, ranks)?;
        let own = world.index();
        let all = world.count();
        let same = (own, all) == (rank as usize, ranks as usize);
        ensure!(
            same,
            Invalid,
            "core {core} is already rank {own} of {all}, not {rank} of {ranks}"
        );
        Ok(world)
    }

    /// The consecutive ranks of the job among which this core is `rank` of `ranks`.
    pub fn context(&self, core: usize, rank: u32, ranks: u32) -> Result<Rank> {
        let world = self.world(core, rank, ranks)?;
        let own = world.index();
        let all = world.count();
        let part = world.communicator().part(rank, ranks).map(Rank::from);
        part.ok_or_else(|| {
            Status::Invalid.because(format_args!(
                "rank {own} of {all} cannot be {rank} of {ranks} in a row"
            ))
        })
    }

    /// Rank 0 relays for the others until they have left, so it leaves last.
    pub fn leave_jobs(&self) {
        let mut worlds: Vec<_> = self
            .cores
            .iter()
            .filter_map(|core| lock(&core.world).take())
            .collect();
        worlds.sort_by_key(|world| std::cmp::Reverse(world.index()));
    }

    pub fn chip(&self) -> &'static Chip {
        self.claim.machine.instance.chip
    }

    pub fn fabric(&self) -> Fabric {
        Fabric::new(self.chip(), self.claim.machine.lnc)
    }
}

/// `nrt_cc_context_t`: one collective for each pair of tensors, with all sizes checked.
pub struct Prepared {
    pub core: usize,
    pub rank: Arc<Rank>,
    pub kind: Kind,
    pub group: Vec<u32>,
    pub element: Element,
    pub fabric: Fabric,
    pub sides: Vec<(Span, Span)>,
}

impl Object for Prepared {
    const KIND: &str = "prepared collective";
}

impl Prepared {
    fn call<'a>(&'a self, input: &Span, origin: &'a str) -> Call<'a> {
        let Prepared {
            kind,
            element,
            fabric,
            ..
        } = *self;
        Call {
            kind,
            group: &self.group,
            pairs: &[],
            element,
            elements: input.len() / element.bytes(),
            fabric,
            origin,
        }
    }

    pub fn checked(self) -> Result<Prepared> {
        for (input, output) in &self.sides {
            let call = self.call(input, "");
            let size = self.element.bytes();
            ensure!(
                input.len().is_multiple_of(size),
                Invalid,
                "{} bytes are not whole elements of {size}",
                input.len()
            );
            call.check(self.rank.index() as u32, self.rank.count() as u32)
                .map_err(|why| Status::Invalid.because(why))?;
            let wanted = call.output_bytes();
            let given = output.len();
            ensure!(
                wanted == given,
                Invalid,
                "the {call} gives {wanted} bytes, but its output has {given}"
            );
        }
        Ok(self)
    }

    pub fn run(&self, function: &str) -> Result {
        let simd = Simd::new(Level::detect()).unwrap_or(Simd::PORTABLE);
        for (input, output) in &self.sides {
            // The two may overlap.
            let call = self.call(input, function);
            let sent = input.read(<[u8]>::to_vec);
            output.write(|received| self.rank.communicator().run(&call, simd, &sent, received))?;
        }
        Ok(())
    }
}
