//! A model on a core, and the device memory that it takes.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use opentrn_driver::{Charge, Counter};
use opentrn_neff::{Neff, VariableKind};
use opentrn_runtime::profile::Report;

use crate::handles::Object;
use crate::lock;
use crate::log::log;
use crate::session::Session;
use crate::status::{Result, Status, ensure, of_load};
use crate::trace::{self, Kind};

pub struct Model {
    pub id: u32,
    pub name: Arc<str>,
    pub program: opentrn_runtime::Model,
    pub session: Arc<Session>,
    /// The logical core that runs it.
    pub core: usize,
    /// Its modelled run, once wanted, unless that depends on its inputs.
    pub modelled: OnceLock<Arc<Report>>,
    pub rank: Option<opentrn_runtime::Rank>,
    _memory: ([Charge; 3], Arc<Scratchpad>),
}

impl Object for Model {
    const KIND: &str = "model";
}

/// A core's models share one scratch area, which grows to the largest and goes with the last.
#[derive(Default)]
pub struct Scratchpad(Mutex<Vec<Charge>>);

impl Model {
    /// A `core` of -1 picks the one with the fewest models.
    pub fn load(session: Arc<Session>, file: &[u8], core: i32) -> Result<Model> {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let models = |core: &usize| session.claim.counter(*core, Counter::Models).load(Relaxed);
        let count = session.cores.len();
        ensure!(
            i64::from(core) < count as i64,
            NotEnoughCores,
            "there is no core {core}: this process has {count}"
        );
        let core = if core == -1 {
            (0..count).min_by_key(models).unwrap_or(0)
        } else {
            session.core(core)?
        };
        let id = NEXT.fetch_add(1, Relaxed);
        let _traced = trace::span(Kind::Load, core, &[("model_id", id.into())], None);

        let mut neff = Neff::parse(file).map_err(|error| match error {
            opentrn_neff::Error::Unsupported(_) => Status::NeffVersion.because(error),
            _ => Status::Invalid.because(error),
        })?;
        check_fit(&session, &neff)?;
        crate::ucode::apply(&mut neff)?;
        let name = Arc::<str>::from(&*neff.origin.name);
        let memory = reserve(&session, core, &neff)?;
        let program = opentrn_runtime::Model::from_neff(neff).map_err(of_load)?;
        session
            .claim
            .counter(core, Counter::Models)
            .fetch_add(1, Relaxed);
        log!(
            Info,
            "loaded model {id}, {name:?} for {}, on core {core}",
            program.chip()
        );
        Ok(Model {
            id,
            name,
            program,
            session,
            core,
            rank: None,
            modelled: OnceLock::new(),
            _memory: memory,
        })
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.session
            .claim
            .counter(self.core, Counter::Models)
            .fetch_sub(1, Relaxed);
    }
}

/// Until the user chooses an instance type, every chip's programs load.
fn check_fit(session: &Session, neff: &Neff) -> Result {
    let machine = &session.claim.machine;
    let made_for = neff.target;
    let present = machine.instance.chip.generation;
    ensure!(
        !machine.chosen
            || made_for == present
            || (made_for < present && session.settings.allow_legacy_neff),
        Invalid,
        "the NEFF was compiled for {}, and the instance is {}; compile it again, or change \
         OPENTRN_INSTANCE{}",
        neff.target.name(),
        machine.instance.name(),
        if made_for < present {
            ", or set NEURON_RT_ALLOW_LEGACY_NEFF=1"
        } else {
            ""
        }
    );
    opentrn_runtime::check_logical_core_size(neff, machine.lnc)
        .map_err(|error| Status::Invalid.because(error))?;
    Ok(())
}

fn reserve(session: &Session, core: usize, neff: &Neff) -> Result<([Charge; 3], Arc<Scratchpad>)> {
    let mut code = 0;
    let mut constants = 0;
    let mut private = 0;
    let mut shared = 0;
    for part in &neff.cores {
        code += part
            .streams
            .iter()
            .map(|stream| stream.len() as u64)
            .sum::<u64>();
        let mut end = 0;
        for variable in &part.variables {
            match variable.kind {
                VariableKind::File(_) => constants += variable.size,
                VariableKind::TmpBuf => private += variable.size,
                VariableKind::Virtual { offset } => end = end.max(offset + variable.size),
                _ => {}
            }
        }
        shared += end;
    }
    let charge = |purpose, bytes| session.claim.charge(core, purpose, bytes);
    let own = [
        charge(Counter::CodeBytes, code)?,
        charge(Counter::ConstantBytes, constants)?,
        charge(Counter::ScratchBytes, private)?,
    ];
    let mut known = lock(&session.cores[core].scratchpad);
    let scratchpad = known.upgrade().unwrap_or_default();
    *known = Arc::downgrade(&scratchpad);
    let mut pages = lock(&scratchpad.0);
    let missing = shared.saturating_sub(pages.iter().map(Charge::bytes).sum());
    if missing > 0 {
        pages.push(charge(Counter::ScratchBytes, missing)?);
    }
    drop(pages);
    Ok((own, scratchpad))
}
