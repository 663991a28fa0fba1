"""Arguments that ask for gates. A model hands them down to attention, which must not drop them."""

REFUSED = {
    **{
        name: f"a model ignores {name}; gates and their options go to the GatedModel of advmask"
        for name in ("gates", "score_gates", "token_gates", "baseline", "zero_gate_grad")
    },
    **{
        name: f"transformers 5 ignores {name}; give it to the GatedModel of advmask as {gates}"
        for name, gates in (
            ("head_mask", "gates"),
            ("decoder_head_mask", "gates['decoder']"),
            ("cross_attn_head_mask", "gates['cross']"),
        )
    },
}
