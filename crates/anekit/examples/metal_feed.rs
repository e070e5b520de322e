//! A Metal kernel fills the engine's input in place, and shared events order the two with no copy and
//! no wait on the CPU: `cargo run --example metal_feed`. It needs a Mac with Apple silicon.

#[cfg(not(target_os = "macos"))]
fn main() -> Result<(), &'static str> {
    Err("this example needs Metal, and so a Mac")
}

#[cfg(target_os = "macos")]
#[allow(unsafe_code)]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use std::ptr::NonNull;

    use anekit::{Device, Model, Options, SharedEvent};
    use objc2::rc::Retained;
    use objc2::runtime::ProtocolObject;
    use objc2_foundation::ns_string;
    use objc2_metal::{
        MTLBuffer, MTLCommandBuffer, MTLCommandEncoder, MTLCommandQueue, MTLComputeCommandEncoder,
        MTLCreateSystemDefaultDevice, MTLDevice, MTLLibrary, MTLSharedEvent, MTLSize,
    };

    // Metal has no default device in a program that does not link Core Graphics.
    #[link(name = "CoreGraphics", kind = "framework")]
    unsafe extern "C" {}

    let gpu = MTLCreateSystemDefaultDevice().ok_or("there is no GPU")?;
    let source = ns_string!(
        "kernel void count(device half *x [[buffer(0)]], uint i [[thread_position_in_grid]]) { x[i] = i + 1; }"
    );
    let library = gpu.newLibraryWithSource_options_error(source, None)?;
    let function = library.newFunctionWithName(ns_string!("count")).ok_or("the kernel is missing")?;
    let pipeline = gpu.newComputePipelineStateWithFunction_error(&function)?;

    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/small_sums.mil");
    let mut model = Model::load(program, &Options::new().device(Device::Ane).as_is(true))?;
    let request = model.request(&[])?;
    // SAFETY: `gpu` is an MTLDevice, and the event below keeps the kernel and the run apart.
    let x = unsafe { request.buffer("x")?.to_metal(NonNull::from(&*gpu).cast()) }?;
    // SAFETY: `to_metal` gives an MTLBuffer that the caller must release.
    let x = unsafe { Retained::<ProtocolObject<dyn MTLBuffer>>::from_raw(x.as_ptr().cast()) }
        .ok_or("no buffer")?;
    let metal_event = gpu.newSharedEvent().ok_or("there are no shared events")?;
    // SAFETY: `metal_event` is an MTLSharedEvent.
    let event = unsafe { SharedEvent::from_metal(NonNull::from(&*metal_event).cast()) }?;

    // The engine's run is queued first. It waits for 1, and answers with 2.
    let ticket = request.submit_between(Some((&event, 1)), Some((&event, 2)));

    let queue = gpu.newCommandQueue().ok_or("no command queue")?;
    let commands = queue.commandBuffer().ok_or("no command buffer")?;
    let encoder = commands.computeCommandEncoder().ok_or("no encoder")?;
    encoder.setComputePipelineState(&pipeline);
    // SAFETY: the kernel writes four halves, which is what the port holds.
    unsafe { encoder.setBuffer_offset_atIndex(Some(&x), 0, 0) };
    let four = MTLSize { width: 4, height: 1, depth: 1 };
    encoder.dispatchThreads_threadsPerThreadgroup(four, four);
    encoder.endEncoding();
    commands.encodeSignalEvent_value(ProtocolObject::from_ref(&*metal_event), 1);
    commands.commit();

    ticket.wait()?;
    let y = request.buffer("y")?.read()?.to_f32();
    println!("{y:?} on {}, and the event is at {}", model.device(), metal_event.signaledValue());
    Ok(())
}
