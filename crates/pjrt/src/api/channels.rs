//! Callbacks, through PJRT's sends and receives. `python/opentrn/_jax/lowering.py` says what goes
//! over each channel.

use std::ffi::c_void;
use std::sync::mpsc::{Sender, channel};

use opentrn_runtime::{Error, Fault};

use super::status::READY;
use super::{List, functions, owned};

/// `PJRT_Chunk`. Whoever is given one frees it.
#[repr(C)]
struct Chunk {
    bytes: List<u8>,
    free: unsafe extern "C" fn(*const u8, *mut c_void),
    owner: *mut c_void,
}

type MakeError = unsafe extern "C" fn(i32, *const u8, usize) -> *mut Error;
type OnSend =
    unsafe extern "C" fn(*mut Chunk, &MakeError, usize, bool, usize) -> Option<Box<Error>>;
type OnReceive = unsafe extern "C" fn(*mut Stream, usize);

/// `PJRT_SendCallbackInfo` or `PJRT_RecvCallbackInfo`.
#[repr(C)]
struct Channel<F> {
    id: usize,
    context: usize,
    callback: F,
}

/// The start of `PJRT_ExecuteOptions`: a list of each kind for each device.
#[repr(C)]
pub struct Channels {
    sends: *const *const Channel<OnSend>,
    receives: *const *const Channel<OnReceive>,
    send_count: usize,
    receive_count: usize,
}

// SAFETY: PJRT lets a plugin call these from any thread, and nothing writes the lists.
unsafe impl Sync for Channels {}

/// `PJRT_CopyToDeviceStream`.
struct Stream {
    total: usize,
    current: usize,
    chunks: Sender<Vec<u8>>,
}

/// # Safety
/// Unless `count` is 0, `lists` has a list of so many for this device.
unsafe fn find<'a, F>(
    lists: *const *const Channel<F>,
    count: usize,
    device: usize,
    id: usize,
) -> Result<&'a Channel<F>, Error> {
    // SAFETY: the caller's promise.
    let mut all = (0..count).map(|n| unsafe { &*lists.add(device).read().add(n) });
    all.find(|channel| channel.id == id).ok_or_else(|| {
        let message = "this executable has a callback that its caller did not give; compile it in \
             the process that runs it";
        Error::new(Fault::Input, message)
    })
}

unsafe extern "C" fn make_error(_code: i32, start: *const u8, length: usize) -> *mut Error {
    // SAFETY: the caller's message.
    let message = String::from_utf8_lossy(unsafe { List { start, length }.get() });
    owned(Error::new(Fault::Program, message))
}

unsafe extern "C" fn free(_: *const u8, owner: *mut c_void) {
    // SAFETY: it is the list that `call` boxed, and a chunk is freed once.
    drop(unsafe { Box::from_raw(owner.cast::<Vec<u8>>()) });
}

impl Channels {
    /// Runs a callback, and gives the `bytes` of its results.
    ///
    /// # Safety
    /// `device` is a position in the execution that these were given for, which has not ended.
    pub unsafe fn call(
        &self,
        device: usize,
        index: usize,
        mut operands: Vec<u8>,
        bytes: usize,
    ) -> Result<Vec<u8>, Error> {
        // SAFETY: the caller's promise.
        let send = unsafe { find(self.sends, self.send_count, device, 2 * index + 1) }?;
        // SAFETY: the same.
        let receive = unsafe { find(self.receives, self.receive_count, device, 2 * index + 2) }?;
        operands.push(0);
        let length = operands.len();
        let mut chunk = Chunk {
            bytes: List::of(&operands),
            free,
            owner: owned(operands).cast(),
        };
        let on_error: MakeError = make_error;
        // SAFETY: the client's function, with its own context and a whole chunk.
        let failure = unsafe { (send.callback)(&mut chunk, &on_error, length, true, send.context) };
        if let Some(error) = failure {
            return Err(*error);
        }

        let (chunks, received) = channel();
        let stream = Stream {
            total: bytes + 1,
            current: 0,
            chunks,
        };
        // SAFETY: the client's function, with its own context. It destroys the stream.
        unsafe { (receive.callback)(owned(stream), receive.context) };
        let mut results = Vec::new();
        while results.len() <= bytes {
            results.extend(received.recv().map_err(|_| {
                Error::new(Fault::Program, "a callback gave less than its results take")
            })?);
        }
        results.truncate(bytes);
        Ok(results)
    }
}

functions! {
    CopyToDeviceStream_Destroy(a: { stream: Option<Box<Stream>> }) { drop(a.stream.take()); }
    CopyToDeviceStream_AddChunk(a: {
        stream: &'static mut Stream, chunk: &'static Chunk, done: *mut c_void,
    }) {
        // SAFETY: the caller's chunk, which is now ours to read and then to free.
        let bytes = unsafe {
            let bytes = a.chunk.bytes.get().to_vec();
            (a.chunk.free)(a.chunk.bytes.start, a.chunk.owner);
            bytes
        };
        a.stream.current += bytes.len();
        // Nobody listens once all has come.
        let _ = a.stream.chunks.send(bytes);
        a.done = READY;
    }
    CopyToDeviceStream_TotalBytes(a: { stream: &'static Stream, bytes: usize }) {
        a.bytes = a.stream.total;
    }
    CopyToDeviceStream_CurrentBytes(a: { stream: &'static Stream, bytes: usize }) {
        a.bytes = a.stream.current;
    }
    CopyToDeviceStream_GranuleSize(a: { stream: usize, bytes: usize }) { a.bytes = 1; }
}
