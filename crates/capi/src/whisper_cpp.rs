//! The five functions through which whisper.cpp runs its encoder in another library (ggml-org/whisper.cpp,
//! src/aneforge). It reads no status but the first's, so failures go to standard error, and give NaN.

use std::ffi::{c_char, c_int};
use std::io::Write;
use std::path::Path;

use anekit::{DType, Error, Event, Model, Options, Port, Result, Tensor};
use half::f16;

use crate::arguments::{array, file, given, utf8};
use crate::error::free;

pub struct WhisperProgram {
    model: Model,
    inputs: Vec<(String, Tensor)>,
    /// Those of the last run, unless it failed or an input has changed since.
    outputs: Vec<(String, Tensor)>,
}

fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "anekit: {text}");
}

fn reported<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    Error::caught(work).inspect_err(|error| say(&format!("{}; {}", error.cause(), error.remedy()))).ok()
}

fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    reported(work).map_or(-1, |()| 0)
}

fn port(ports: Vec<Port>, name: &str, count: usize) -> Result<Port> {
    ports
        .into_iter()
        .find(|port| port.name == name && port.shape.iter().product::<usize>() == count)
        .ok_or_else(|| {
            Error::invalid(
                format!("the bundle has no port `{name}` of {count} elements"),
                "write it again with `anekit compile --whisper-cpp`",
            )
        })
}

/// Loads the folder of `path`. anekit has its own cache, and chooses the device itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ane_e5rt_program_compile(
    path: *const c_char,
    _cache: *const c_char,
    _devices: u64,
    input_names: *const *const c_char,
    input_sizes: *const usize,
    input_count: usize,
    output_names: *const *const c_char,
    output_sizes: *const usize,
    output_count: usize,
) -> Option<Box<WhisperProgram>> {
    reported(|| {
        // The bundle was verified by its logits, so a run is only checked for overflow, as in `anekit transcribe`.
        let options = Options::new().tolerance(f64::INFINITY).on_event(|event| {
            if let Event::Notice(notice) = event {
                say(notice);
            }
        });
        // SAFETY: it is null or a C string.
        let model = Model::load(unsafe { file(path) }?.parent().unwrap_or(Path::new(".")), &options)?;
        let sides = [
            (model.inputs(), input_names, input_sizes, input_count),
            (model.outputs(), output_names, output_sizes, output_count),
        ];
        for (ports, names, sizes, count) in sides {
            // SAFETY: each is null or has `count` entries, and the names are C strings.
            unsafe {
                for (&name, size) in array(names, count, "names")?.iter().zip(array(sizes, count, "sizes")?) {
                    port(ports.clone(), utf8(name, "name")?, size / size_of::<f16>())?;
                }
            }
        }
        say(&format!("the encoder runs on {}", model.device()));
        Ok(Box::new(WhisperProgram { model, inputs: Vec::new(), outputs: Vec::new() }))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ane_e5rt_program_set_input_fp16(
    program: Option<&mut WhisperProgram>,
    name: *const c_char,
    values: *const u16,
    count: usize,
) -> c_int {
    status(|| {
        let program = given(program, "program")?;
        program.outputs.clear();
        // SAFETY: it is null or a C string.
        let name = unsafe { utf8(name, "name") }?;
        program.inputs.retain(|(own, _)| own != name);
        let Port { name, shape, .. } = port(program.model.inputs(), name, count)?;
        // SAFETY: it is null or has `count` values.
        let bytes = bytemuck::cast_slice(unsafe { array(values, count, "values") }?);
        Tensor::from_bytes(DType::Fp16, &shape, bytes.into())
            .map(|tensor| program.inputs.push((name, tensor)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ane_e5rt_program_execute(program: Option<&mut WhisperProgram>) -> c_int {
    status(|| {
        let program = given(program, "program")?;
        program.outputs.clear();
        program.model.run(&program.inputs).map(|outputs| program.outputs = outputs.tensors)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ane_e5rt_program_get_output_fp16(
    program: Option<&WhisperProgram>,
    name: *const c_char,
    values: *mut u16,
    count: usize,
) -> c_int {
    status(|| {
        // SAFETY: it is null or a C string.
        let (program, name) = (given(program, "program")?, unsafe { utf8(name, "name") }?);
        port(program.model.outputs(), name, count)?;
        given((!values.is_null()).then_some(()), "values")?;
        let found = program.outputs.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor.to_f32());
        for index in 0..count {
            let value = found.as_ref().map_or(f16::NAN, |found| f16::from_f32(found[index]));
            // SAFETY: it has room for `count` values.
            unsafe { values.add(index).write(value.to_bits()) };
        }
        found
            .map(drop)
            .ok_or_else(|| Error::invalid("the encoder has not run on these inputs", "see the error above"))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ane_e5rt_program_release(program: Option<Box<WhisperProgram>>) {
    free(program);
}
