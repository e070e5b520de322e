//! The printer, and reading back what it wrote.

use std::collections::HashSet;

use anekit_base::{ErrorKind, Result};
use anekit_formats::blob::BlobWriter;
use anekit_formats::mil;
use anekit_ir::{Builder, DType, Graph, Tensor, Type};

use crate::{evaluate, print_and_read};

fn counting(dtype: DType, shape: &[usize]) -> Tensor {
    let ty = Type::new(dtype, shape);
    Tensor::from_values(ty.clone(), (0..ty.count()).map(|index| index as f64))
}

fn layers() -> Result<Graph> {
    let mut b = Builder::new();
    let ty = Type::new(DType::Fp16, &[1, 2]);
    let (x, skip) = (b.input("x", ty.clone())?, b.input("skip", ty)?);
    let (zero, scale) = (Tensor::scalar(DType::Int8, -1.0), counting(DType::Fp16, &[2]));
    let weight =
        b.label("mlp.0").constexpr_affine_dequantize(counting(DType::Int8, &[2, 2]), zero, scale, 0)?;
    let product = b.matmul(x, weight, false, false)?;
    let factor = b.scalar_like(x, 0.1);
    let scaled = b.label("scale").mul(product, factor)?;
    let y = b.label("").concat(&[scaled, skip], 0, false)?;
    b.output("y", y)?;
    Ok(b.finish())
}

#[test]
fn programs_are_spelt_like_those_that_ran_on_hardware() {
    let (text, _) = print_and_read(&layers().unwrap());
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    let blob = |offset| {
        format!(r#"BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64({offset}))"#)
    };
    let dequantize = format!(
        "tensor<fp16, [2, 2]> mlp_0 = constexpr_affine_dequantize()[axis = int32(0), name = string(\"mlp_0\"), \
         quantized_data = tensor<int8, [2, 2]>({}), scale = tensor<fp16, [2]>({}), zero_point = int8(-1)];",
        blob(64),
        blob(192),
    );
    assert_eq!(lines[0], "program(1.3)");
    assert_eq!(
        lines[3..],
        [
            "func main<ios18>(tensor<fp16, [1, 2]> skip, tensor<fp16, [1, 2]> x) {",
            &dequantize,
            r#"bool mlp_0_1_transpose_x = const()[name = string("mlp_0_1_transpose_x"), val = bool(false)];"#,
            "tensor<fp16, [1, 2]> mlp_0_1 = matmul(transpose_x = mlp_0_1_transpose_x, \
             transpose_y = mlp_0_1_transpose_x, x = x, y = mlp_0)[name = string(\"mlp_0_1\")];",
            r#"fp16 scale_y = const()[name = string("scale_y"), val = fp16(0x1.998p-4)];"#,
            r#"tensor<fp16, [1, 2]> scale = mul(x = mlp_0_1, y = scale_y)[name = string("scale")];"#,
            r#"int32 concat_axis = const()[name = string("concat_axis"), val = int32(0)];"#,
            "tensor<fp16, [2, 2]> y = concat(axis = concat_axis, interleave = mlp_0_1_transpose_x, \
             values = (scale, skip))[name = string(\"concat\")];",
            "} -> (y);",
            "}",
        ]
    );
}

#[test]
fn reading_what_was_printed_gives_the_same_graph() {
    let graph = layers().unwrap();
    let (text, read) = print_and_read(&graph);
    let input = |_: &str| counting(DType::Fp16, &[1, 2]);
    assert_eq!(evaluate(&read, input), evaluate(&graph, input));
    assert_eq!(print_and_read(&read), (text, read));
}

#[test]
fn any_label_gives_unique_valid_names() -> Result<()> {
    let mut b = Builder::new();
    let mut x = b.input("x", Type::new(DType::Fp32, &[2]))?;
    for label in ["x", "y", "a", "a", "a_1", "fp16", "tensor", "0", "层", "\")];\n} -> (x); //", "@", ""] {
        x = b.label(label).softmax(x, 0)?;
    }
    b.output("y", x)?;
    let (text, read) = print_and_read(&b);
    assert_eq!(read.nodes().len(), b.nodes().len());
    let names: Vec<_> =
        text.split("name = string(\"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert_eq!(names.iter().collect::<HashSet<_>>().len(), b.nodes().len() + 1);
    assert!(names.iter().all(|name| anekit_ir::identifier(name) == *name), "{names:?}");
    Ok(())
}

#[test]
fn outputs_that_no_op_names_pass_through_identity() -> Result<()> {
    let mut b = Builder::new();
    let x = b.input("x", Type::new(DType::Fp32, &[2]))?;
    let parts = b.split(x, 0, Some(2), &[])?;
    let flags = b.add_constant(counting(DType::Bool, &[2, 1]));
    let exact = Tensor::new(Type::new(DType::Int64, &[1]), (i64::MIN + 1).to_le_bytes().to_vec().into())?;
    let exact = b.add_constant(exact);
    for (name, value) in [("copy", x), ("a", parts[1]), ("b", parts[1]), ("flags", flags), ("exact", exact)] {
        b.output(name, value)?;
    }
    let (text, read) = print_and_read(&b);
    assert_eq!(text.matches("= identity(").count(), 4);
    assert!(
        text.contains("[-9223372036854775807]") && print_and_read(&read).0.contains("[-9223372036854775807]")
    );
    assert!(read.outputs().iter().map(|port| &port.name).eq(b.outputs().iter().map(|port| &port.name)));
    let input = |_: &str| counting(DType::Fp32, &[2]);
    assert_eq!(evaluate(&read, input), evaluate(&b, input));
    Ok(())
}

#[test]
fn what_mil_cannot_say_is_refused() {
    let print = |input: &str, output: &str| {
        let mut b = Builder::new();
        let x = b.input(input, Type::new(DType::Fp32, &[2]))?;
        let y = b.rms_norm(x, &[0], None, 1e-5)?;
        b.output(output, y)?;
        mil::print(&b, &mut BlobWriter::new())
    };
    assert!(print("input.1", "y").unwrap_err().remedy().contains("`input_1`"));
    assert!(print("x", "x").unwrap_err().cause().contains("both named"));
    assert_eq!(print("x", "y").unwrap_err().kind(), ErrorKind::Internal);
}
