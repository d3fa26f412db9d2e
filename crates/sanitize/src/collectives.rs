//! Collectives that two engines start in no fixed order.
//!
//! Ranks pair their collectives by order alone. If one rank can start two in either order, each may
//! meet the other's partner, and where they are alike nothing else would tell.

use foldhash::HashMap;
use opentrn_collectives::{Call, Kind as CallKind};
use opentrn_isa::Engine;
use opentrn_sim::Place;

use crate::finding::fold;
use crate::order::Order;
use crate::trace::{StepId, Trace};
use crate::{Finding, Kind, Subject};

/// Collectives that could be taken for one another: a core's within one group. A send's group
/// starts with the sender, so it differs from a receive's.
type Line = (usize, Vec<u32>, bool);

#[derive(Default)]
pub struct Collectives {
    latest: HashMap<Line, (Engine, StepId)>,
    /// The instructions of neighbours in a line that different engines started.
    handovers: Vec<[StepId; 2]>,
}

impl Collectives {
    /// The collective's transfer has just begun.
    pub fn note(&mut self, trace: &Trace, place: Place, call: &Call) {
        let transfer = trace
            .steps
            .iter()
            .rposition(|step| step.place() == place)
            .filter(|_| call.group.len() > 1);
        let Some(step) = transfer.map(|transfer| trace.issuer(StepId::new(transfer))) else {
            return;
        };
        let line = (
            place.core,
            call.group.to_vec(),
            matches!(call.kind, CallKind::Send | CallKind::Receive),
        );
        let before = self.latest.insert(line, (place.engine, step));
        self.handovers.extend(
            before
                .filter(|&(engine, _)| engine != place.engine)
                .map(|(_, first)| [first, step]),
        );
    }

    pub fn describe(self, subject: &Subject, trace: &Trace, order: &Order) -> Vec<Finding> {
        let unordered = self
            .handovers
            .into_iter()
            .filter(|&[first, second]| !order.starts_before(first, second));
        let places = unordered.map(|steps| steps.map(|step| trace.step(step).place()));
        let describe = |([first, second], repeats): ([Place; 2], _)| {
            let message = "two collectives start in no fixed order, so another rank may pair them \
                the other way round";
            let sites = vec![
                subject.site(first, "starts one here"),
                subject.site(second, "this may start first"),
            ];
            let help =
                vec!["start both on one engine, or make the second wait for the first".into()];
            Finding {
                help,
                repeats,
                ..Finding::new(Kind::Race, message.into(), sites)
            }
        };
        fold(places, |places| places.map(|place| subject.likeness(place)))
            .into_iter()
            .map(describe)
            .collect()
    }
}
