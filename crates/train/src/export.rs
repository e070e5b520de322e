//! A run's result, in the files that transformers and peft read.

use std::collections::BTreeSet;
use std::path::Path;

use anekit_base::{Result, files};
use anekit_ir::{DType, Type};
use serde_json::{Value, json};

use crate::origin::{CONFIG_FILE, GENERATION_FILE, Origin};
use crate::stack::Lora;

/// transformers 4 refuses weights that do not say whose layout they have.
const PYTORCH: &[(&str, &str)] = &[("format", "pt")];
const PEFT_PREFIX: &str = "base_model.model.";
const SPECIAL_TOKENS: [&str; 3] = ["bos_token", "eos_token", "pad_token"];

#[derive(Clone, Debug)]
pub struct Array<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: &'a [f32],
}

/// Writes fp32 arrays with no copy of them in memory.
pub fn write_safetensors(path: &Path, arrays: &[Array], metadata: &[(&str, &str)]) -> Result<()> {
    let stored = arrays.iter().map(|array| {
        (array.name.as_str(), Type::new(DType::Fp32, &array.shape), bytemuck::cast_slice(array.values))
    });
    anekit_formats::safetensors::write_safetensors(path, &Vec::from_iter(stored), metadata)
        .map(|()| files::sync_name(path))
}

/// Writes a Hugging Face model into `folder`. The config comes last, so a folder that has one is whole.
pub fn write_model(folder: &Path, origin: &Origin, arrays: &[Array]) -> Result<()> {
    write_safetensors(&folder.join("model.safetensors"), arrays, PYTORCH)?;
    let config = model_config(origin)?;
    for (name, contents) in origin.text_files() {
        files::write_durably(&folder.join(name), contents.as_bytes())?;
    }
    if origin.text_files().iter().all(|(name, _)| *name != GENERATION_FILE) {
        let ids = SPECIAL_TOKENS.map(|token| format!("{token}_id")).map(|key| (config[&key].clone(), key));
        let known = ids.into_iter().filter(|(id, _)| !id.is_null()).map(|(id, key)| (key, id));
        write_json(&folder.join(GENERATION_FILE), &known.collect())?;
    }
    write_json(&folder.join(CONFIG_FILE), &config)
}

fn model_config(origin: &Origin) -> Result<Value> {
    let mut config = origin.config_json().clone();
    config["architectures"] = json!([origin.config()?.architecture.class]);
    // transformers 5 reads the first, and 4 the second.
    config["dtype"] = "float32".into();
    config["torch_dtype"] = "float32".into();
    if let Some(tokenizer) = origin.foreign_tokenizer() {
        for token in SPECIAL_TOKENS {
            config[format!("{token}_id")] = tokenizer.named_id(token).into();
        }
    }
    Ok(config)
}

/// Writes a PEFT adapter into `folder`. Arrays are named `MODULE.lora_A.weight` and `MODULE.lora_B.weight`.
pub(crate) fn write_adapter(folder: &Path, origin: &Origin, lora: &Lora, arrays: &[Array]) -> Result<()> {
    let Lora { rank, alpha, .. } = *lora;
    let prefixed = |array: &Array<'_>| format!("{PEFT_PREFIX}{}", array.name);
    let renamed: Vec<_> =
        arrays.iter().map(|array| Array { name: prefixed(array), ..array.clone() }).collect();
    write_safetensors(&folder.join("adapter_model.safetensors"), &renamed, PYTORCH)?;
    let modules = arrays.iter().filter_map(|array| array.name.strip_suffix(".lora_A.weight"));
    let targets: BTreeSet<_> = match &lora.targets[..] {
        [] => modules.filter_map(|module| module.rsplit('.').next()).collect(),
        chosen => chosen.iter().map(String::as_str).collect(),
    };
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.name(),
        "r": rank,
        // Some readers take only a whole number.
        "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
        "lora_dropout": 0.0,
        "target_modules": targets,
        "bias": "none",
        "fan_in_fan_out": origin.config()?.stores_inputs_first,
        "inference_mode": true,
    });
    write_json(&folder.join("adapter_config.json"), &config)
}

pub(crate) fn write_json(path: &Path, json: &Value) -> Result<()> {
    files::write_durably(path, format!("{json:#}\n").as_bytes())
}
