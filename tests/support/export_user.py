"""Uses exports as a stranger would: run as a script, it can import neither the plugin nor fairseq."""

import json
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["alibi_plugin", "fairseq", "sentencepiece"]))

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline  # noqa: E402


@torch.inference_mode()
def findings(folder, text, prompts, new_tokens):
    trust = {"trust_remote_code": (Path(folder) / "modeling_alibi.py").exists()}
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, **trust),
        AutoTokenizer.from_pretrained(folder, **trust),
    )
    model.generation_config.suppress_tokens.append(tokenizer.eos_token_id)  # only random weights would write it
    ids, batch = tokenizer(text, return_tensors="pt").input_ids, tokenizer(prompts, padding=True, return_tensors="pt")

    def generated(**options):
        return model.generate(**batch, max_new_tokens=new_tokens, **options)[:, batch.input_ids.size(1) :].tolist()

    writer = pipeline("text-generation", model=model, tokenizer=tokenizer)
    return {
        "class": type(model).__name__,
        "ids": ids[0].tolist(),
        "loss": float(model(ids, labels=ids).loss),
        "greedy": generated(),
        "uncached": generated(use_cache=False),
        "beam": generated(num_beams=3),
        "text": writer(prompts[0], max_new_tokens=new_tokens, do_sample=False)[0]["generated_text"],
    }


jobs = json.loads(Path(sys.argv[1]).read_text())
Path(sys.argv[2]).write_text(json.dumps({name: findings(**job) for name, job in jobs.items()}))
