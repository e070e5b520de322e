//! For `tools/latency/fit.py`: builds the graph of each row of a table of timings, and prints a CSV line
//! for each of its kernels, with the cost model's features and its present estimate.

use std::collections::HashMap;
use std::path::Path;

use anekit_base::{Error, Result, files};
use anekit_compiler::Chip;
use anekit_compiler::cost::{Features, Storage, estimate_from};
use anekit_ir::{Builder, DType, Tensor, Type, Value};

struct Workload<'a> {
    row: HashMap<&'a str, &'a str>,
    graph: Builder,
}

impl Workload<'_> {
    fn sizes<const N: usize>(&self, columns: [&str; N]) -> [usize; N] {
        columns.map(|column| self.row[column].parse().expect("a size is a whole number"))
    }

    fn input(&mut self, shape: &[usize]) -> Result<Value> {
        let name = format!("input{}", self.graph.inputs().len());
        let dtype = DType::from_name(self.row["io_dtype"]).expect("io_dtype is a MIL type");
        let port = self.graph.input(&name, Type::new(dtype, shape))?;
        self.graph.cast(port, "fp16")
    }

    fn weight(&mut self, shape: &[usize]) -> Result<Value> {
        let ty = Type::new(DType::Fp16, shape);
        Ok(self.graph.add_constant(Tensor::new(ty.clone(), vec![0; ty.byte_len()].into())?))
    }

    fn linear(&mut self, x: Value, columns: usize) -> Result<Value> {
        let weight = self.weight(&[columns, self.graph.ty(x).width()])?;
        self.graph.linear(x, weight, None)
    }

    fn convs(&mut self) -> Result<Value> {
        let [batch, k, n, h, w, side, stride, pad, depth] =
            self.sizes(["batch", "k", "n", "h", "w", "kernel", "stride", "pad", "depth"]);
        let (mut x, mut weight) = (self.input(&[batch, k, h, w])?, self.weight(&[n, k, side, side])?);
        for _ in 0..depth {
            x = self.graph.conv(x, weight, None, &[stride; 2], "custom", &[pad; 4], &[1, 1], 1)?;
            if self.row["op"] == "conv_relu" {
                x = self.graph.relu(x)?;
            }
            if self.row["weights"] != "const_shared" {
                weight = self.weight(&[n, n, side, side])?;
            }
        }
        Ok(x)
    }

    /// Over `[batch, length, width]` rows, and `cached` earlier positions.
    fn attention(&mut self, x: Value, cached: usize) -> Result<Value> {
        let ([heads], shape) = (self.sizes(["heads"]), self.graph.shape(x).to_vec());
        let (batch, length, width) = (shape[0], shape[1], shape[2] / heads);
        let mut project = |cached: usize| {
            let rows = self.linear(x, shape[2])?;
            let rows = self.graph.reshape(rows, &[batch, length, heads, width])?;
            let rows = self.graph.transpose(rows, &[0, 2, 1, 3])?;
            if cached == 0 {
                return Ok(rows);
            }
            let cache = self.input(&[batch, heads, cached, width])?;
            self.graph.concat(&[cache, rows], 2, false)
        };
        let (query, keys, values) = (project(0)?, project(cached)?, project(cached)?);
        let scores = self.graph.matmul(query, keys, false, true)?;
        let shares = self.graph.softmax(scores, -1)?;
        let mixed = self.graph.matmul(shares, values, false, false)?;
        let mixed = self.graph.transpose(mixed, &[0, 2, 1, 3])?;
        let mixed = self.graph.reshape(mixed, &shape)?;
        self.linear(mixed, shape[2])
    }

    fn norm(&mut self, x: Value) -> Result<Value> {
        let length = self.graph.reduce_l2_norm(x, &[-1], true)?;
        self.graph.real_div(x, length)
    }

    fn decode(&mut self) -> Result<Value> {
        let [batch, k, n, depth, cached, vocabulary] =
            self.sizes(["batch", "k", "n", "depth", "ctx", "vocab"]);
        let mut x = self.input(&[batch, 1, k])?;
        for _ in 0..depth {
            let attended = self.norm(x).and_then(|normed| self.attention(normed, cached))?;
            x = self.graph.add(x, attended)?;
            let normed = self.norm(x)?;
            let (gate, up) = (self.linear(normed, n)?, self.linear(normed, n)?);
            let gated = self.graph.silu(gate).and_then(|gate| self.graph.mul(gate, up))?;
            let down = self.linear(gated, k)?;
            x = self.graph.add(x, down)?;
        }
        self.norm(x).and_then(|normed| self.linear(normed, vocabulary))
    }

    fn features(mut self, chip: Chip) -> Result<Features> {
        let result = match self.row["kind"] {
            "conv" | "conv_chain" => self.convs()?,
            "decode" => self.decode()?,
            kind => {
                let [m, k] = self.sizes(["m", "k"]);
                let dtype = DType::from_name(self.row["io_dtype"]).expect("io_dtype is a MIL type");
                let x = self.graph.input("x", Type::new(dtype, &[1, m, k]))?;
                match kind {
                    "matmul" => self.linear(x, self.sizes(["n"])[0])?,
                    "attention" => self.attention(x, 0)?,
                    "elementwise" => self.graph.relu(x)?,
                    _ => {
                        return Err(Error::invalid(format!("unknown kind {kind}"), "add it to this example"));
                    }
                }
            }
        };
        let result = self.graph.cast(result, self.row["io_dtype"])?;
        self.graph.output("y", result)?;
        // Compression changes no shape, so it is marked on the kernels of the dense graph.
        let mut features = Features::of(&self.graph, chip);
        for kernel in features.kernels.iter_mut().filter(|kernel| kernel.multiply_adds > 0.0) {
            kernel.has_int8_operands = self.row["act_dtype"] == "int8";
            kernel.storage = match self.row["weight_dtype"] {
                "int8" => Storage::Integer,
                "lut4" => Storage::Palette,
                "sparse68" => Storage::Sparse,
                _ => Storage::Dense,
            };
        }
        Ok(features)
    }
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).ok_or_else(|| Error::invalid("no table", "give timings.csv"))?;
    let text = files::read_text(Path::new(&path))?;
    let header = text.lines().next().unwrap_or_default();
    println!("id,ms,with_copies_ms,ports,macs,weights,operand,activations,storage,window,w8a8,stall");
    for line in text.lines().skip(1) {
        let row: HashMap<_, _> = header.split(',').zip(line.split(',')).collect();
        let (id, chip) = (row["id"], row["chip"].parse()?);
        let features = Workload { row, graph: Builder::new() }.features(chip)?;
        let estimate = estimate_from(&features, chip);
        for kernel in &features.kernels {
            println!(
                "{id},{},{},{},{},{},{},{},{:?},{},{},{}",
                estimate.ms,
                estimate.with_copies_ms,
                features.port_bytes,
                kernel.multiply_adds,
                kernel.weight_bytes,
                kernel.operand_bytes,
                kernel.activation_bytes,
                kernel.storage,
                u8::from(kernel.has_window),
                u8::from(kernel.has_int8_operands),
                u8::from(kernel.stalls),
            );
        }
    }
    Ok(())
}
