//! Downloads from the Hugging Face Hub into its shared cache.
