//! A name for a module that differs wherever its compiled form could.

use std::hash::{Hash, Hasher};

use opentrn_backend::ir::{Kernel, Module};
use sha2::{Digest, Sha256};

/// Fields come a few bytes at a time, and SHA-256 is fast only on many blocks at once.
const BATCH_BYTES: usize = 1 << 14;

#[derive(Default)]
struct Batches {
    batch: Vec<u8>,
    sha256: Sha256,
}

impl Hasher for Batches {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.batch.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("the digest is wider than this")
    }
}

impl Batches {
    fn add_each(&mut self, items: &[impl Hash]) {
        items.len().hash(self);
        for item in items {
            item.hash(self);
            if self.batch.len() > BATCH_BYTES {
                self.sha256.update(&self.batch);
                self.batch.clear();
            }
        }
    }
}

/// In hexadecimal. It holds for one build of opentrn.
pub(crate) fn digest(module: &Module) -> String {
    let mut batches = Batches::default();
    for kernel in &module.cores {
        // With no `..`, so that a new field cannot be forgotten.
        let Kernel {
            chip,
            name,
            inputs,
            outputs,
            buffers,
            labels,
            origins,
            statements,
            waits,
        } = kernel;
        (chip.name, chip.has_legacy_fp8(), name).hash(&mut batches);
        format!("{inputs:?}{outputs:?}").hash(&mut batches);
        batches.add_each(buffers);
        batches.add_each(labels);
        batches.add_each(origins);
        batches.add_each(statements);
        batches.add_each(waits);
    }
    format!(
        "{:x}",
        batches.sha256.chain_update(batches.batch).finalize()
    )
}
