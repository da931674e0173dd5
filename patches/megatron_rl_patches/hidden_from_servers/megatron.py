raise ImportError("megatron-rl hides Megatron from SGLang's servers, which need none of it")
