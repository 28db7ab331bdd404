"""vLLM 0.36's own scheduler, cache manager and event publisher, with random tokens in place of a model."""

import json
import random
from pathlib import Path

import torch
import vllm.platforms
from remote import answer_calls
from vllm.platforms.cpu import CpuPlatform

# The CUDA wheel finds no device here, and no worker is ever started that would need setting up.
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
vllm.platforms._current_platform = CpuPlatform()

BLOCK_SIZE = 16
MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 64,
    "vocab_size": 1000,
}


def plan_cache(config, groups):
    from vllm.v1.attention.backends import utils as backends
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

    attention = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=64, dtype=torch.float16)
    state = MambaSpec(block_size=BLOCK_SIZE, shapes=((BLOCK_SIZE * 128,),), dtypes=(torch.float16,))
    kinds = {
        "full": managers.FullAttentionManager.layer_config(attention),
        "window": managers.SlidingWindowManager.layer_config(attention, sliding_window=3 * BLOCK_SIZE),
        "mamba": managers.MambaManager.layer_config(state, enable_prefix_caching=True),
    }
    if "mamba" in groups:
        config.cache_config.mamba_block_size = BLOCK_SIZE
    layers = {f"model.layers.{number}.attn": kinds[kind] for number, kind in enumerate(groups)}
    layouts = [layout.name for layout in backends._DEFAULT_LAYOUT_PREFERENCE]
    backends.resolve_kv_cache_layout(config, [layouts], list(layers.values()))
    return planning.plan_kv_cache(
        config, [layers], [2**30], planning.get_global_kv_cache_groups(config, [layers])
    )[0]


class Engine:
    scheduler = None

    def open(self, endpoint, replay_endpoint, groups, blocks, cpu_blocks):
        from vllm.config import KVEventsConfig, KVTransferConfig
        from vllm.engine.arg_utils import EngineArgs
        from vllm.utils.hashing import get_hash_fn_by_name
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.structured_output import StructuredOutputManager

        self.close()
        Path("config.json").write_text(json.dumps(MODEL_CONFIG))
        offload = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": cpu_blocks * BLOCK_SIZE * 256},
        )
        config = EngineArgs(
            model=str(Path.cwd()),
            skip_tokenizer_init=True,
            enforce_eager=True,
            async_scheduling=False,
            dtype="float16",
            max_model_len=24 * BLOCK_SIZE,
            block_size=BLOCK_SIZE,
            num_gpu_blocks_override=blocks,
            enable_prefix_caching=True,
            kv_transfer_config=offload if cpu_blocks else None,
            kv_events_config=KVEventsConfig(
                enable_kv_cache_events=True, endpoint=endpoint, replay_endpoint=replay_endpoint
            ),
        ).create_engine_config()
        config.cache_config.num_gpu_blocks = blocks
        cache = plan_cache(config, groups)
        cache.hash_block_size = BLOCK_SIZE
        cache.cache_hit_alignment_tokens = BLOCK_SIZE
        self.scheduler = Scheduler(
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK_SIZE,
            hash_block_size=BLOCK_SIZE,
        )
        digest = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(digest)
        self.hasher = kv_cache_utils.get_request_block_hasher(BLOCK_SIZE, digest)
        self.random = random.Random(0)

    def close(self):
        if self.scheduler:
            self.scheduler.kv_event_publisher.shutdown()

    def reset(self):
        return self.scheduler.reset_prefix_cache()

    def generate(self, token_ids, new_tokens, lora_name=None, cache_salt=None):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest
        from vllm.v1.request import Request

        request = Request(
            request_id=str(self.random.getrandbits(64)),
            prompt_token_ids=token_ids,
            sampling_params=SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False),
            pooling_params=None,
            lora_request=lora_name and LoRARequest(lora_name, 1, lora_name),
            cache_salt=cache_salt,
            block_hasher=self.hasher,
        )
        self.scheduler.add_request(request)
        outputs = []
        while self.scheduler.has_requests():
            outputs += self.step(request)
        publisher = self.scheduler.kv_event_publisher
        publisher._event_queue.join()
        return {
            "cached_tokens": next(
                out.prefill_stats.num_cached_tokens for out in outputs if out.prefill_stats
            ),
            "token_ids": list(request.all_token_ids),
            "last_seq": publisher._buffer[-1][0] if publisher._buffer else None,
        }

    def step(self, request):
        from vllm.v1.outputs import ModelRunnerOutput

        plan = self.scheduler.schedule()
        running = list(plan.num_scheduled_tokens)
        prefilled = request.num_computed_tokens >= request.num_tokens
        result = ModelRunnerOutput(
            req_ids=running,
            sampled_token_ids=[[self.random.randrange(1000)] * prefilled for _ in running],
            kv_connector_output=plan.kv_connector_metadata and finish_transfers(plan.kv_connector_metadata),
        )
        return [
            out
            for client in self.scheduler.update_from_output(plan, result).values()
            for out in client.outputs
        ]


def finish_transfers(transfers):
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
    from vllm.v1.outputs import KVConnectorOutput

    done = dict.fromkeys([*transfers.load_jobs, *transfers.store_jobs], 1)
    return KVConnectorOutput(
        finished_recving={job.req_id for job in transfers.load_jobs.values() if not job.sync},
        kv_connector_worker_meta=OffloadingWorkerMetadata(completed_jobs=done, ready_ranks={0}),
    )


if __name__ == "__main__":
    engine = Engine()
    answer_calls(engine)
    engine.close()
