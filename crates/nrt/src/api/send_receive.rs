//! `nrt_async_sendrecv_*`. Cores go by the machine's numbers here, not by the process's.

use std::net::IpAddr;

use crate::export::export;
use crate::handles::Handle;
use crate::links::{Link, MAX_LINKS, MAX_PENDING, Request, Station};
use crate::pointers::{Out, Text};
use crate::status::{Result, Status, ensure};
use crate::tensor::Tensor;
use crate::{lock, session};

fn with_station<R>(core: i32, user: impl FnOnce(&mut Option<Station>) -> Result<R>) -> Result<R> {
    let session = session::current()?;
    let own = &session.claim.cores;
    ensure!(
        own.contains(&(core as usize)),
        Failure,
        "core {core} is not among this process's, {own:?}"
    );
    user(&mut lock(&session.cores[core as usize - own.start].station))
}

fn opened(station: &mut Option<Station>) -> Result<&mut Station> {
    station
        .as_mut()
        .ok_or_else(|| Status::Failure.because("call nrt_async_sendrecv_init for this core first"))
}

type Open = fn(&mut Station, IpAddr, u32) -> Result<Link>;

fn link(open: Open, (host, peer): (Text, i32), core: i32, link: Out<Handle<Link>>) -> Result {
    link.check()?;
    let text = host.get()?;
    let host = text
        .trim()
        .parse()
        .map_err(|_| Status::Failure.because(format_args!("{text:?} is no IP address")))?;
    ensure!(peer >= 0, Failure, "there is no core {peer}");
    Handle::create(
        with_station(core, |station| open(opened(station)?, host, peer as u32))?,
        link,
    )
}

export!(
    fn nrt_async_sendrecv_get_max_num_communicators_per_lnc(count: Out<i32>) -> Status {
        count.set(MAX_LINKS as i32)
    }

    fn nrt_async_sendrecv_get_max_num_pending_request(count: Out<i32>) -> Status {
        count.set(MAX_PENDING as i32)
    }

    fn nrt_async_sendrecv_init(core: i32) -> Status {
        with_station(core, |station| {
            ensure!(
                station.is_none(),
                Failure,
                "core {core} has been initialised already"
            );
            Station::new(core as u32).map(|new| *station = Some(new))
        })
    }

    fn nrt_async_sendrecv_close(core: i32) -> Status {
        with_station(core, |station| {
            let was_idle = opened(station)?.is_idle();
            *station = None;
            ensure!(
                was_idle,
                Failure,
                "core {core} was still connecting, or had requests in flight"
            );
            Ok(())
        })
    }

    fn nrt_async_sendrecv_connect(
        host: Text,
        peer: i32,
        core: i32,
        sender: Out<Handle<Link>>,
    ) -> Status {
        link(Station::connect, (host, peer), core, sender)
    }

    fn nrt_async_sendrecv_accept(
        host: Text,
        peer: i32,
        core: i32,
        receiver: Out<Handle<Link>>,
    ) -> Status {
        link(Station::accept, (host, peer), core, receiver)
    }

    fn nrt_async_sendrecv_test_comm(link: Handle<Link>, done: Out<bool>) -> Status {
        done.set(link.get()?.is_connected()?)
    }

    fn nrt_async_sendrecv_send_tensor(
        tensor: Handle<Tensor>,
        offset: usize,
        size: usize,
        link: Handle<Link>,
        request: Out<Handle<Request>>,
    ) -> Status {
        request.check()?;
        Handle::create(
            link.get()?
                .submit(tensor.get()?.part(offset, size)?, true)?,
            request,
        )
    }

    fn nrt_async_sendrecv_recv_tensor(
        tensor: Handle<Tensor>,
        offset: usize,
        size: usize,
        link: Handle<Link>,
        request: Out<Handle<Request>>,
    ) -> Status {
        request.check()?;
        Handle::create(
            link.get()?
                .submit(tensor.get()?.part(offset, size)?, false)?,
            request,
        )
    }

    fn nrt_async_sendrecv_test_request(
        request: Handle<Request>,
        done: Out<bool>,
        size: Out<usize>,
    ) -> Status {
        done.check()?;
        let outcome = request.get()?.size();
        if !matches!(outcome, Ok(None)) {
            request.remove()?;
        }
        done.set(outcome?.inspect(|&moved| size.offer(moved)).is_some())
    }

    /// A receive is done only once its bytes are in the tensor, so nothing is left to wait for.
    fn nrt_async_sendrecv_flush(core: i32) -> Status {
        with_station(core, |station| opened(station).map(drop))
    }
);
