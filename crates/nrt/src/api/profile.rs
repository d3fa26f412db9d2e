//! Device profiles, one at a time, continuously, or with the system trace.

use std::path::PathBuf;

use super::sys_trace::{Options, enable};
use crate::export::export;
use crate::handles::Handle;
use crate::model::Model;
use crate::pointers::{Names, Out, Text};
use crate::profile::{self, ACTIVITIES, DEFAULT_FOLDER, DEVICE, Inspection};
use crate::session;
use crate::status::{Result, Status, ensure};
use crate::trace::Kind;

/// The folder, unless it is the default.
type Continuous = Handle<Options<Option<PathBuf>>>;
type Config = Handle<Options<Inspection>>;

/// `nrt_inspect_export_mask_t`.
const EXPORT_TRACE: u32 = 1;
const EXPORT_PROFILES: u32 = 2;

fn folder(name: Text) -> Result<PathBuf> {
    ensure!(
        !name.get()?.is_empty(),
        Invalid,
        "the folder's name is empty"
    );
    name.path().map(PathBuf::from)
}

export!(
    fn nrt_profile_start(model: Handle<Model>, path: Text) -> Status {
        profile::start(&*model.get()?, path.path()?)
    }

    fn nrt_profile_stop(path: Text) -> Status {
        session::check()?;
        profile::stop(path.path()?)
    }

    fn nrt_profile_continuous_options_allocate(options: Out<Continuous>) -> Status {
        Handle::create(Options::default(), options)
    }

    fn nrt_profile_continuous_options_free(options: Continuous) -> Status {
        options.free()
    }

    fn nrt_profile_continuous_options_set_output_dir(options: Continuous, name: Text) -> Status {
        let folder = folder(name)?;
        options.edit(|chosen| *chosen = Some(folder))
    }

    fn nrt_profile_continuous_start(options: Continuous) -> Status {
        session::check()?;
        options.chosen().and_then(|_| profile::start_continuous())
    }

    fn nrt_profile_continuous_save(core: u32, options: Continuous) -> Status {
        profile::save_continuous(
            session::current()?.core(core)?,
            &options.chosen()?.unwrap_or(DEFAULT_FOLDER.into()),
        )
    }

    fn nrt_profile_continuous_stop() -> Status {
        session::check().map(|()| profile::stop_continuous())
    }

    fn nrt_inspect_begin() -> Status {
        session::check()?;
        profile::begin_inspection(Inspection::from_environment()?)
    }

    fn nrt_inspect_begin_with_options(config: Config) -> Status {
        session::check()?;
        profile::begin_inspection(config.chosen()?)
    }

    fn nrt_inspect_stop() -> Status {
        session::check().and_then(|()| profile::stop_inspection())
    }

    fn nrt_inspect_export(mask: u32) -> Status {
        session::check()?;
        ensure!(
            mask & !(EXPORT_TRACE | EXPORT_PROFILES) == 0,
            Invalid,
            "{mask:#x} is no nrt_inspect_export_mask_t"
        );
        profile::export_inspection(mask & EXPORT_TRACE != 0, mask & EXPORT_PROFILES != 0)
    }

    fn nrt_inspect_get_instance_output_dir(output: Text, path: Out<u8>, room: usize) -> Status {
        let mut text = profile::process_folder(&folder(output)?)
            .into_os_string()
            .into_encoded_bytes();
        text.push(0);
        ensure!(
            text.len() <= room,
            Invalid,
            "the path takes {} bytes, and there is room for {room}",
            text.len()
        );
        path.set_all(&text)
    }

    fn nrt_inspect_config_set_inspect_device_profile_mode(config: Config, mode: u32) -> Status {
        ensure!(
            mode <= 2,
            Invalid,
            "{mode} is no nrt_inspect_device_profile_mode_t"
        );
        config.edit(|inspection| inspection.activities[DEVICE] = mode != 0)
    }

    fn nrt_inspect_config_set_device_profile_num_warmup(config: Config, executions: u32) -> Status {
        config.edit(|inspection| inspection.warmup = executions)
    }

    fn nrt_inspect_config_allocate(config: Out<Config>) -> Status {
        Handle::create(Options::default(), config)
    }

    fn nrt_inspect_config_set_defaults(config: Config) -> Status {
        config.edit(|inspection| *inspection = Inspection::default())
    }

    fn nrt_inspect_config_free(config: Config) -> Status {
        config.free()
    }

    fn nrt_inspect_config_set_session_id(config: Config, id: i32) -> Status {
        config.edit(|inspection| inspection.session_id = id)
    }

    fn nrt_inspect_config_set_output_dir(config: Config, name: Text) -> Status {
        let folder = folder(name)?;
        config.edit(|inspection| inspection.folder = folder)
    }

    fn nrt_inspect_config_set_sys_trace_max_events_per_nc(config: Config, capacity: u64) -> Status {
        config.edit(|inspection| inspection.filter.capacity = capacity)
    }

    fn nrt_inspect_config_set_capture_enabled_for_nc(
        config: Config,
        core: u32,
        enabled: bool,
    ) -> Status {
        config.edit(|inspection| enable(&mut inspection.filter.muted_cores, core as usize, enabled))
    }

    fn nrt_inspect_config_set_capture_enabled_for_event_type_string(
        config: Config,
        name: Text,
        enabled: bool,
    ) -> Status {
        let kind = Kind::named(&name.get()?)?;
        config.edit(|inspection| enable(&mut inspection.filter.muted_kinds, kind, enabled))
    }

    fn nrt_inspect_config_set_enable_inspect(config: Config, enabled: bool) -> Status {
        config.edit(|inspection| inspection.enabled = enabled)
    }

    fn nrt_inspect_config_set_enable_inspect_on_fail(config: Config, enabled: bool) -> Status {
        config.edit(|inspection| inspection.on_failure = enabled)
    }

    fn nrt_inspect_config_set_activity(config: Config, name: Text, enabled: bool) -> Status {
        let name = name.get()?;
        let named = ACTIVITIES.map(|activity| name == activity || name == "all");
        ensure!(
            named.contains(&true),
            Invalid,
            "{name:?} is not one of {} or all",
            ACTIVITIES.join(", ")
        );
        config.edit(|it| {
            it.activities =
                std::array::from_fn(|n| if named[n] { enabled } else { it.activities[n] })
        })
    }

    fn nrt_inspect_config_get_all_activity_types(names: Out<Names>, count: Out<usize>) -> Status {
        Names::give(&ACTIVITIES, names, count)
    }

    fn nrt_inspect_config_get_enabled_activity_types(
        config: Config,
        names: Out<Names>,
        count: Out<usize>,
    ) -> Status {
        let activities = config.get().and_then(|_| config.chosen())?.activities;
        let enabled = ACTIVITIES
            .into_iter()
            .zip(activities)
            .filter_map(|(name, on)| on.then_some(name));
        Names::give(&enabled.collect::<Vec<_>>(), names, count)
    }

    fn nrt_inspect_config_free_activity_types(names: Names, count: usize) {
        names.free(count);
        Ok(())
    }
);
