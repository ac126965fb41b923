//! Machines on which the GPU cannot be used, imitated with libraries that only report a count or a version.
#![cfg(target_os = "linux")]

use std::process::Command;

use crate::support::{Desk, Outcome, document, said};

/// Hides NVIDIA's libraries behind ones that see `gpus` GPUs and have these major versions.
fn imitate(desk: &Desk, gpus: u32, [driver, nvrtc, blas]: [u32; 3]) {
    let source = format!(
        "int cuInit(unsigned flags) {{ return 0; }}
         int cuDeviceGetCount(int *count) {{ *count = {gpus}; return 0; }}
         int cuDriverGetVersion(int *version) {{ *version = {driver} * 1000; return 0; }}
         int nvrtcVersion(int *major, int *minor) {{ *major = {nvrtc}; *minor = 0; return 0; }}
         unsigned long cublasLtGetVersion(void) {{ return {blas} * 10000; }}"
    );
    desk.save("nvidia.c", source);
    for library in ["libcuda.so", "libnvrtc.so", "libcublasLt.so"] {
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "nvidia.c", "-o", library]).current_dir(desk.path(""));
        assert!(compile.status().unwrap().success());
    }
}

fn ask_on(desk: &Desk, device: &str) -> Outcome {
    Outcome::of(desk.asking(&["--device", device]).env("LD_LIBRARY_PATH", desk.path("")), "")
}

#[test]
fn auto_says_what_to_install_and_uses_the_cpu_where_cuda_is_refused() {
    let desk = Desk::new();
    desk.save("document.txt", document(3));
    let on_the_cpu = desk.ask(&[]);
    for (versions, advice) in [
        ([13, 11, 13], "pip install nvidia-cuda-nvrtc"),
        ([13, 13, 11], "pip install nvidia-cublas"),
        ([12, 13, 13], "update the driver, or install the libraries of CUDA 12"),
    ] {
        imitate(&desk, 1, versions);
        let auto = ask_on(&desk, "auto");
        assert!(auto.stderr.contains("using the CPU") && auto.stderr.contains(advice), "{}", auto.stderr);
        assert_eq!(said(&auto.objects()[0]), said(&on_the_cpu));
        ask_on(&desk, "cuda").assert_refused(1, &[advice]);
    }
}

#[test]
fn without_a_gpu_auto_is_silent_and_cuda_is_refused() {
    let desk = Desk::new();
    desk.save("document.txt", document(3));
    imitate(&desk, 0, [13; 3]);
    let auto = ask_on(&desk, "auto");
    assert!(auto.status == 0 && !auto.stderr.contains("GPU"), "{}", auto.stderr);
    ask_on(&desk, "cuda").assert_refused(1, &["no GPU", "--device cpu"]);
}
