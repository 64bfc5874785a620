"""Small configurations of real models compile whole, into one program."""

import pytest

from helpers.torch_checks import check, check_each, normal, torch

TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
MODELS = {
    "BertModel": {**TEXT, "intermediate_size": 64},
    "GPT2LMHeadModel": TEXT,
    "LlamaForCausalLM": {**TEXT, "intermediate_size": 64, "num_key_value_heads": 2},
    "ViTModel": {**TEXT, "intermediate_size": 64, "image_size": 32, "patch_size": 8},
    "ResNetModel": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "ConvNextModel": {
        "num_stages": 2,
        "hidden_sizes": [8, 16],
        "depths": [1, 1],
        "layer_scale_init_value": 1.0,
    },
    "MobileNetV2Model": {"depth_multiplier": 0.25, "initializer_range": 0.2},
}


def built(name):
    model_type = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(0)
    return model_type(model_type.config_class(**MODELS[name])).eval()


@pytest.mark.parametrize("name", MODELS)
def test_no_fallback(name):
    model = built(name)
    inputs = {"pixel_values": normal(1, 3, 32, 32)}
    if model.main_input_name == "input_ids":
        mask = torch.arange(12) < torch.tensor([[12], [8]])
        inputs = {"input_ids": torch.randint(99, (2, 12)), "attention_mask": mask.long()}
    assert len(check(lambda inputs: model(**inputs)[0], inputs, tolerance=1e-4)) == 1


@pytest.mark.parametrize("name", ["BertModel", "LlamaForCausalLM", "ResNetModel"])
def test_one_program_serves_all_sizes(name):
    model = built(name)
    calls = [{"pixel_values": normal(*shape)} for shape in ((2, 3, 32, 24), (4, 3, 17, 41))]
    if model.main_input_name == "input_ids":
        ids = [torch.randint(99, shape) for shape in ((2, 12), (3, 35))]
        calls = [{"input_ids": x, "attention_mask": (x >= 0).long().tril(7)} for x in ids]
    each = [(inputs,) for inputs in calls]
    assert len(check_each(lambda inputs: model(**inputs)[0], each, tolerance=1e-4, dynamic=True)) == 1
