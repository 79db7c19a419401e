"""What the tests of whole engines share."""

ON = {"additional_config": {"moegraph": True}}
MASKS = {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}


def generate(engine, prompts, parameters):
    return [result.outputs[0] for result in engine.generate(prompts, parameters, use_tqdm=False)]


def worker_of(engine):
    return engine.collective_rpc(lambda worker: worker)[0]
