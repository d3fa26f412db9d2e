//! Our reader against our writer and against damage. `tests/files/test_formats.py` holds both to
//! NumPy and safetensors.

use std::io::Write;

use opentrn_tensors::{DType, View, atomic, open, write};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const NAMES: [&str; 3] = ["t.safetensors", "t.npz", "t"];

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_name_type_and_shape_comes_back(
        name in "[a-c%./:2F é\n]{1,8}",
        dtype in prop::sample::select(DType::all().collect::<Vec<_>>()),
        shape in prop::collection::vec(prop::sample::select(vec![0, 1, 5, 129]), 0..3),
    ) {
        let data: Vec<u8> = (0..dtype.bytes(&shape).unwrap()).map(|n| (n * 7) as u8).collect();
        for file in NAMES {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join(file);
            let written = write(&path, &[View { name: &name, dtype, shape: &shape, data: &data }]);
            prop_assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), usize::from(written.is_ok()));
            if let Err(error) = written {
                prop_assert!(file != "t" && error.cause.contains("cannot"), "{}", error);
                continue;
            }
            let [tensor] = &open(&path).unwrap()[..] else { panic!("not one tensor") };
            prop_assert_eq!((&tensor.name, tensor.shape(), tensor.holds(dtype)), (&name, &shape[..], true));
            prop_assert_eq!(&tensor.data().unwrap()[..], &data[..]);
        }
    }
}

#[test]
fn every_truncation_is_an_error_and_no_damage_panics() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["t.safetensors", "t.npz", "t.npy"] {
        let path = folder.path().join(file);
        write(
            &path,
            &[View {
                name: "t",
                dtype: DType::I16,
                shape: &[2, 3],
                data: &[7; 12],
            }],
        )
        .unwrap();
        let whole = std::fs::read(&path).unwrap();
        let reads = |bytes: &[u8]| {
            std::fs::write(&path, bytes).unwrap();
            open(&path).is_ok_and(|tensors| tensors.iter().all(|tensor| tensor.data().is_ok()))
        };
        assert!(reads(&whole));
        for at in 0..whole.len() {
            assert!(!reads(&whole[..at]), "{file} cut to {at} bytes");
            let mut damaged = whole.clone();
            damaged[at] ^= 0xFF;
            let in_checksummed_data = file == "t.npz" && whole[at..].starts_with(&[7, 7]);
            assert!(!(reads(&damaged) && in_checksummed_data));
        }
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    std::fs::write(&path, "old").unwrap();
    let result = atomic::write_file(&path, |file| {
        file.write_all(&[0; 100_000])
            .and(Err(std::io::Error::other("full")))
    });
    assert!(result.unwrap_err().to_string().contains("full"));
    assert!(
        atomic::write_folder(&folder.path().join("new"), |_| Err(std::io::Error::other(
            "full"
        )))
        .is_err()
    );
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}
