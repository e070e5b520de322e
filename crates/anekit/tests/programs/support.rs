//! A program in a temporary folder, and the ways to run it.

use std::fs;
use std::path::{Path, PathBuf};

use anekit::{Cache, Compiled, DType, Model, Options, Outputs, Result, Sample, Tensor};
use anekit_compiler::attested_routes;
use anekit_formats::blob::BlobWriter;
use anekit_formats::mil;
use anekit_ir::{Builder, Graph, Type, Value};
use tempfile::TempDir;

/// One chip for each set of rules.
pub const SIMS: [&str; 3] = ["sim:m1", "sim:m4", "sim:m5"];
pub const INF: f64 = f64::INFINITY;

pub type Inputs<'a> = [(&'a str, Tensor)];

/// When dropped, it checks that every engine program compiled from it holds only attested forms.
pub struct Program {
    pub scratch: TempDir,
    pub path: PathBuf,
}

impl Program {
    pub fn at(path: &Path) -> Self {
        Self { scratch: tempfile::tempdir().unwrap(), path: path.to_owned() }
    }

    pub fn from_text(text: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("model.mil");
        fs::write(&path, text).unwrap();
        Self { scratch, path }
    }

    pub fn from_parts(parameters: &str, body: &str, outputs: &str) -> Self {
        Self::from_text(&format!(
            "program(1.3) {{ func main<ios18>({parameters}) {{\n{body}\n}} -> ({outputs}); }}"
        ))
    }

    pub fn from_graph(graph: &Graph) -> Self {
        let mut blob = BlobWriter::new();
        let program = Self::from_text(&mil::print(graph, &mut blob).unwrap());
        fs::create_dir(program.scratch.path().join("weights")).unwrap();
        let weights = program.scratch.path().join(mil::WEIGHT_FILE);
        anekit_base::files::write_atomically(&weights, |file| blob.write_to(file)).unwrap();
        program
    }

    /// A program with ports like `inputs`, whose output `y` is what `body` makes of them.
    pub fn build(inputs: &Inputs<'_>, body: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>) -> Self {
        let mut builder = Builder::new();
        let declare =
            |(name, given): &(&str, Tensor)| builder.input(name, Type::new(given.dtype(), given.shape()));
        let values: Vec<Value> = inputs.iter().map(declare).collect::<Result<_>>().unwrap();
        let result = body(&mut builder, &values).unwrap();
        builder.output("y", result).unwrap();
        Self::from_graph(&builder.finish())
    }

    pub fn options(&self, device: &str) -> Options {
        let cache = Cache::at(self.scratch.path().join("cache"));
        Options::new().device(device.parse().unwrap()).threads(1).cache(cache)
    }

    pub fn run(&self, device: &str, inputs: &Inputs<'_>) -> Result<Outputs> {
        Model::load(&self.path, &self.options(device))?.run(inputs)
    }

    pub fn run_as_is(&self, device: &str, inputs: &Inputs<'_>) -> Result<Outputs> {
        Model::load(&self.path, &self.options(device).as_is(true))?.run(inputs)
    }

    /// Where [`Program::compile`] writes.
    pub fn out(&self) -> PathBuf {
        self.scratch.path().join("out")
    }

    pub fn compile(&self, sim: &str, sample: Option<&Inputs<'_>>) -> Result<Compiled> {
        let owned = |inputs: &Inputs<'_>| {
            Sample::Tensors(inputs.iter().map(|(name, given)| (name.to_string(), given.clone())).collect())
        };
        let chip = sim.strip_prefix("sim:").unwrap().parse()?;
        anekit::compile(&self.path, self.out(), chip, sample.map(owned).as_slice(), &self.options(sim))
    }

    /// Runs what [`Program::compile`] wrote.
    pub fn run_folder(&self, device: &str, inputs: &Inputs<'_>) -> Result<Outputs> {
        Model::load(self.out(), &self.options(device))?.run(inputs)
    }

    /// The outputs on `cpu` and on each chip, straight from the text and through a compiled folder.
    #[track_caller]
    pub fn run_everywhere(&self, what: &str, inputs: &Inputs<'_>) -> Vec<(String, Outputs)> {
        let mut outcomes = vec![(format!("{what} on cpu"), self.run("cpu", inputs))];
        for sim in SIMS {
            outcomes.push((format!("{what} on {sim}"), self.run(sim, inputs)));
            let compiled = self.compile(sim, Some(inputs)).and_then(|_| self.run_folder(sim, inputs));
            outcomes.push((format!("{what} compiled for {sim}"), compiled));
        }
        let passed = |(route, outcome): (String, Result<Outputs>)| {
            let outputs = outcome.unwrap_or_else(|error| panic!("{route}: {error}"));
            (route, outputs)
        };
        outcomes.into_iter().map(passed).collect()
    }

    /// Checks the first output on every route of [`Program::run_everywhere`].
    #[track_caller]
    pub fn expect_everywhere(&self, what: &str, inputs: &Inputs<'_>, expected: &[f64], tolerance: f64) {
        for (route, outputs) in self.run_everywhere(what, inputs) {
            assert_close(&route, &first(&outputs), expected, tolerance);
        }
    }

    /// The forms in all the engine programs that have been compiled from this one.
    pub fn emitted_forms(&self) -> Vec<String> {
        let is_engine_program = |file: &PathBuf| {
            file.ends_with("model.mil") && file.ancestors().nth(2).is_some_and(|up| up.ends_with("programs"))
        };
        let files = files_below(self.scratch.path()).into_iter().filter(is_engine_program);
        files.flat_map(|file| forms_in(&file)).collect()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            for form in self.emitted_forms() {
                assert!(attested_routes(&form).is_some(), "the compiler emitted {form}");
            }
        }
    }
}

/// Each statement but the constants, as its op and sorted operand names.
pub fn forms_in(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let program = mil::parse(&text).unwrap();
    let statements = program.functions.iter().flat_map(|function| &function.statements);
    let form = |statement: &mil::syntax::Statement<'_>| {
        let mut names: Vec<&str> = statement.arguments.iter().map(|argument| argument.name.text).collect();
        names.sort_unstable();
        format!("{}({})", statement.op.text, names.join(", "))
    };
    statements.map(form).filter(|form| form != "const()").collect()
}

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub fn files_below(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        entries(path).iter().flat_map(|entry| files_below(entry)).collect()
    } else {
        vec![path.into()]
    }
}

pub fn path_from_environment(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")).into()
}

/// `values` are repeated until they fill the shape.
pub fn data(dtype: DType, shape: &[usize], values: &[f64]) -> anekit_ir::Tensor {
    let ty = Type::new(dtype, shape);
    anekit_ir::Tensor::from_values(ty.clone(), values.iter().copied().cycle().take(ty.count()))
}

/// See [`data`].
pub fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_bytes(dtype, shape, data(dtype, shape, values).bytes().to_vec()).unwrap()
}

pub fn fp16(shape: &[usize], values: &[f64]) -> Tensor {
    tensor(DType::Fp16, shape, values)
}

/// Numbers between `-size` and `size`. If that is a power of two, they have few enough bits for fp16.
pub fn noise(seed: u64, count: usize, size: f64) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| f64::from(random.i32(-1024..=1024)) / 1024.0 * size).collect()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.as_bytes().chunks(tensor.dtype().bits() / 8).map(|bytes| tensor.dtype().read(bytes)).collect()
}

pub fn first(outputs: &Outputs) -> Vec<f64> {
    values(&outputs.tensors[0].1)
}

/// The largest finite magnitude.
pub fn peak(values: &[f64]) -> f64 {
    values.iter().filter(|value| value.is_finite()).fold(0.0, |peak, value| value.abs().max(peak))
}

/// The largest difference; infinite if only one side has a NaN.
pub fn distance(found: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let difference = |(a, b): (&f64, &f64)| match (a - b).abs() {
        _ if a == b || a.is_nan() && b.is_nan() => 0.0,
        difference => difference.min(INF),
    };
    found.iter().zip(expected).map(difference).fold(0.0, f64::max)
}

#[track_caller]
pub fn assert_close(what: &str, found: &[f64], expected: &[f64], tolerance: f64) {
    let (off, shown) = (distance(found, expected), found.len().min(16));
    assert!(off <= tolerance, "{what}: off by {off}: {:?}, not {:?}", &found[..shown], &expected[..shown]);
}

/// `x` times the transpose of `weight`, both with rows of `depth`.
pub fn product(x: &[f64], weight: &[f64], depth: usize) -> Vec<f64> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    x.chunks(depth).flat_map(|row| weight.chunks(depth).map(move |column| dot(row, column))).collect()
}

/// Multiplies by the transpose of a constant.
pub fn project(builder: &mut Builder, x: Value, columns: usize, weight: &[f64]) -> Result<Value> {
    let weight = data(builder.ty(x).dtype, &[columns, builder.ty(x).width()], weight);
    let weight = builder.add_constant(weight);
    builder.matmul(x, weight, false, true)
}

/// The first output of a call that the engine could not answer.
#[track_caller]
pub fn first_in_fp32(outcome: Result<Outputs>) -> Vec<f64> {
    let outputs = outcome.unwrap();
    assert!(outputs.ran_in_fp32, "the engine answered with {:?}", first(&outputs));
    first(&outputs)
}
