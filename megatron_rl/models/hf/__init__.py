"""Finding, reading and writing Hugging Face and PEFT folders."""
