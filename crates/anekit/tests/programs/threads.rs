//! The number of threads changes no result.

use anekit::{DType, Model};

use crate::support::{Program, data, first, fp16, noise, peak, project};

#[test]
fn the_simulator_gives_the_same_bits_on_any_number_of_threads() {
    for rows in [1, 3, 301] {
        let inputs = [("x", fp16(&[1, 3, rows, 210], &noise(1, 3 * rows * 210, 2.0)))];
        let program = Program::build(&inputs, |builder, ports| {
            let filters = builder.add_constant(data(DType::Fp16, &[3, 3, 3, 3], &noise(2, 81, 0.25)));
            let x = builder.conv(ports[0], filters, None, &[], "same", &[], &[], 1)?;
            let x = builder.layer_norm(x, &[3], None, None, 1e-5)?;
            let x = project(builder, x, 1003, &noise(3, 1003 * 210, 0.125))?;
            let x = builder.silu(x)?;
            let x = project(builder, x, 67, &noise(4, 67 * 1003, 0.125))?;
            let x = builder.scaled_dot_product_attention(x, x, x, None)?;
            let mean = builder.reduce_mean(x, &[1, 2], true)?;
            builder.add(x, mean)
        });
        for as_is in [true, false] {
            let run = |threads: usize| {
                let options = program.options("sim:m4").threads(threads).as_is(as_is);
                Model::load(&program.path, &options).unwrap().run(&inputs).unwrap()
            };
            let alone = run(1);
            assert!(peak(&first(&alone)) > 0.5);
            for threads in [2, 3, 7] {
                assert!(run(threads).tensors == alone.tensors, "{rows} rows on {threads} threads");
            }
        }
    }
}
