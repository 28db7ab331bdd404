"""`vllm` from the official CUDA wheel, on a CPU. It runs in the engine's own Python; see README.md.

All of it is vLLM's but the worker. That runs the real model through transformers, greedily, on a paged
KV cache that the scheduler's block tables address.
"""

# ruff: noqa: E402 (the platform must be changed before the rest of vLLM is imported)
import torch
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.check_and_update_config = classmethod(lambda *_: None)  # it asks for triton-cpu
CpuPlatform.update_block_size_for_backend = classmethod(lambda *_: None)

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Worker(WorkerBase):
    def init_device(self):
        torch.set_num_threads(1)

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 2**32

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self):
        pass

    def load_model(self, **_):
        from transformers import AttentionInterface, AutoModelForCausalLM

        AttentionInterface.register("paged_cpu", self.attend)
        self.model = AutoModelForCausalLM.from_pretrained(
            self.model_config.model, dtype=torch.bfloat16, attn_implementation="paged_cpu"
        )
        self.hf, self.size, self.requests = self.model.config, self.cache_config.block_size, {}

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(
            block_size=self.size,
            num_kv_heads=self.hf.num_key_value_heads,
            head_size=self.hf.head_dim,
            dtype=torch.bfloat16,
        )
        return {
            f"model.layers.{n}.attn": FullAttentionManager.layer_config(spec)
            for n in range(self.hf.num_hidden_layers)
        }

    def initialize_from_config(self, config):
        self.kv = torch.zeros(
            self.hf.num_hidden_layers,
            2,
            self.hf.num_key_value_heads,
            config.num_blocks * self.size,
            self.hf.head_dim,
            dtype=torch.bfloat16,
        )

    def attend(self, module, query, key, value, _mask, **_):
        cache, new, slots = self.kv[module.layer_idx], query.shape[2], self.slots
        cache[:, :, slots[-new:]] = torch.cat([key, value])
        keys, values = cache[:, :, slots].split(1)
        mask = torch.ones(new, len(slots), dtype=torch.bool).tril(len(slots) - new)
        return torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, mask, enable_gqa=True
        ).transpose(1, 2), None

    @torch.no_grad()
    def execute_model(self, plan):
        for done in plan.finished_req_ids:
            self.requests.pop(done, None)
        starts = {}
        for new in plan.scheduled_new_reqs:
            self.requests[new.req_id] = list(new.prefill_token_ids), list(new.block_ids[0])
            starts[new.req_id] = new.num_computed_tokens
        old = plan.scheduled_cached_reqs
        for name, blocks, start in zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True):
            self.requests[name][1].extend(blocks[0] if blocks else ())
            starts[name] = start
        sampled = []
        for name, count in plan.num_scheduled_tokens.items():
            (tokens, blocks), start = self.requests[name], starts[name]
            positions = torch.arange(start + count)
            self.slots = torch.tensor(blocks)[positions // self.size] * self.size + positions % self.size
            logits = self.model(
                torch.tensor([tokens[start : start + count]]),
                position_ids=positions[None, start:],
                use_cache=False,
                logits_to_keep=1,
            ).logits
            sampled.append([int(logits.argmax())] if start + count == len(tokens) else [])
            tokens += sampled[-1]
        return ModelRunnerOutput(req_ids=list(plan.num_scheduled_tokens), sampled_token_ids=sampled)


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
