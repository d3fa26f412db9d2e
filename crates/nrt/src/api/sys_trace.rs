//! Capturing and fetching the system trace.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

use crate::export::export;
use crate::handles::{self, Handle, Object};
use crate::pointers::{Names, Out, Text};
use crate::status::{Result, Status};
use crate::trace::{self, Filter, KINDS, Kind};
use crate::{lock, session};

/// Options that C sets one at a time, perhaps before `nrt_init`.
#[derive(Default)]
pub struct Options<T>(Mutex<T>);

impl<T: Send + 'static> Object for Options<T> {
    const KIND: &str = "set of options";
    const IN_SESSION: bool = false;
}

impl<T: Clone + Default + Send + 'static> Handle<Options<T>> {
    pub fn edit(self, change: impl FnOnce(&mut T)) -> Result {
        self.get().map(|options| change(&mut lock(&options.0)))
    }

    /// Null stands for the defaults.
    pub fn chosen(self) -> Result<T> {
        if self.is_null() {
            Ok(T::default())
        } else {
            self.get().map(|options| lock(&options.0).clone())
        }
    }

    pub fn free(self) -> Result {
        if self.is_null() {
            Ok(())
        } else {
            self.remove().map(drop)
        }
    }
}

type Config = Handle<Options<Filter>>;
type FetchOptions = Handle<Options<Fetch>>;

#[derive(Clone, Default)]
struct Fetch {
    core: Option<usize>,
    /// 0 for all.
    most: usize,
}

struct Json {
    _text: String,
}

impl Object for Json {
    const KIND: &str = "trace buffer";
    const IN_SESSION: bool = false;
}

pub fn enable<T: Ord>(muted: &mut BTreeSet<T>, item: T, enabled: bool) {
    if enabled {
        muted.remove(&item);
    } else {
        muted.insert(item);
    }
}

fn give_kinds(filter: &Filter, names: Out<Names>, count: Out<usize>) -> Result {
    let enabled = KINDS
        .iter()
        .filter(|(kind, _)| !filter.muted_kinds.contains(kind));
    Names::give(
        &enabled.map(|(_, name)| *name).collect::<Vec<_>>(),
        names,
        count,
    )
}

export!(
    fn nrt_sys_trace_config_allocate(config: Out<Config>) -> Status {
        Handle::create(Options::default(), config)
    }

    fn nrt_sys_trace_config_set_defaults(config: Config) {
        config.edit(|filter| *filter = Filter::default())
    }

    fn nrt_sys_trace_config_free(config: Config) {
        config.free()
    }

    fn nrt_sys_trace_config_set_max_events_per_nc(config: Config, capacity: u64) {
        config.edit(|filter| filter.capacity = capacity)
    }

    fn nrt_sys_trace_config_set_capture_enabled_for_nc(config: Config, core: u32, enabled: bool) {
        config.edit(|filter| enable(&mut filter.muted_cores, core as usize, enabled))
    }

    fn nrt_sys_trace_config_set_capture_enabled_for_event_type(
        config: Config,
        name: Text,
        enabled: bool,
    ) -> Status {
        let kind = Kind::named(&name.get()?)?;
        config.edit(|filter| enable(&mut filter.muted_kinds, kind, enabled))
    }

    fn nrt_sys_trace_get_event_types(names: Out<Names>, count: Out<usize>) -> Status {
        give_kinds(&Filter::default(), names, count)
    }

    fn nrt_sys_trace_config_get_enabled_event_types(
        config: Config,
        names: Out<Names>,
        count: Out<usize>,
    ) -> Status {
        give_kinds(&lock(&config.get()?.0), names, count)
    }

    fn nrt_sys_trace_free_event_types(names: Names, count: usize) {
        names.free(count);
        Ok(())
    }

    fn nrt_sys_trace_start(config: Config) -> Status {
        session::check()?;
        trace::start(config.chosen()?)
    }

    fn nrt_sys_trace_stop() -> Status {
        session::check().map(|()| trace::stop())
    }

    fn nrt_sys_trace_fetch_options_allocate(options: Out<FetchOptions>) -> Status {
        Handle::create(Options::default(), options)
    }

    fn nrt_sys_trace_fetch_options_set_defaults(options: FetchOptions) {
        options.edit(|fetch| *fetch = Fetch::default())
    }

    fn nrt_sys_trace_fetch_options_free(options: FetchOptions) {
        options.free()
    }

    fn nrt_sys_trace_fetch_options_set_max_events_per_nc(options: FetchOptions, most: usize) {
        options.edit(|fetch| fetch.most = most)
    }

    fn nrt_sys_trace_fetch_options_set_nc_idx(options: FetchOptions, core: i64) {
        options.edit(|fetch| fetch.core = core.try_into().ok())
    }

    fn nrt_sys_trace_fetch_events(
        buffer: Out<*const u8>,
        length: Out<usize>,
        options: FetchOptions,
    ) -> Status {
        session::check()?;
        let Fetch { core, most } = options.chosen()?;
        buffer.check()?;
        length.check()?;
        let mut text = trace::fetch(core, if most == 0 { usize::MAX } else { most })?;
        length.set(text.len())?;
        text.push('\0');
        handles::lend(text.as_ptr(), Json { _text: text }, buffer)
    }

    fn nrt_sys_trace_buffer_free(buffer: Handle<Json>) {
        if buffer.is_null() {
            Ok(())
        } else {
            buffer.remove().map(drop)
        }
    }

    fn nrt_trace_start(with_memory: bool) -> Status {
        session::check()?;
        let muted_kinds = if with_memory {
            BTreeSet::new()
        } else {
            [Kind::Allocate, Kind::Free].into()
        };
        trace::start(Filter {
            muted_kinds,
            ..Filter::default()
        })
    }

    fn nrt_trace_stop(file: Text) -> Status {
        session::check()?;
        let path = file.path()?;
        let text = trace::fetch(None, usize::MAX)?;
        trace::stop();
        let written =
            opentrn_tensors::atomic::write_file(path, |file| file.write_all(text.as_bytes()));
        written.map_err(|error| Status::Failure.because(error))
    }
);
