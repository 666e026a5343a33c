"""The components of a diffusers pipeline, against their configs and against each other."""

import shutil

import diffusers
import pytest
import transformers

import tensorcheck
from tests.chat_models import SIZES, chat_tokenizer, edit_json
from tests.files import alarms

pytestmark = pytest.mark.filterwarnings("ignore")


def text_encoder(**changes):
    ids = {"vocab_size": 259, "bos_token_id": 256, "eos_token_id": 258}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**SIZES | ids | changes))


def vae(**changes):
    return diffusers.AutoencoderKL(block_out_channels=[32], **changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=32, **blocks)
    parts = vae(), text_encoder(), chat_tokenizer(), unet, diffusers.DDIMScheduler(), None, None
    diffusers.StableDiffusionPipeline(*parts).save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture
def pipeline(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "pipeline")


def problems(target, **options):
    return [f"{f.severity} {f.rule}: {f.problem}" for f in tensorcheck.scan(target, **options).findings]


def test_a_sound_pipeline(saved, pipeline):
    assert alarms(pipeline, like=saved) == []


@pytest.mark.parametrize(
    ("component", "key", "value"),
    [
        ("unet", "in_channels", 9),
        ("unet", "out_channels", 8),
        ("unet", "cross_attention_dim", 64),
        ("unet", "block_out_channels", [96]),
        ("vae", "latent_channels", 2),
    ],
)
def test_a_component_against_its_config(pipeline, component, key, value):
    edit_json(pipeline / component / "config.json", **{key: value})
    (problem,) = problems(pipeline / component)
    assert problem.startswith(f"error config-mismatch: config.json has {key}")
    with pytest.raises((ValueError, RuntimeError), match=r"size|shape"):
        diffusers.AutoModel.from_pretrained(pipeline / component)


def test_a_text_encoder_of_another_width(pipeline):
    text_encoder(hidden_size=64).save_pretrained(pipeline / "text_encoder")
    assert problems(pipeline) == [
        "error config-mismatch: config.json has cross_attention_dim 32, but text_encoder is 64 wide"
    ]


def test_a_vae_with_other_latents(pipeline):
    vae(latent_channels=16).save_pretrained(pipeline / "vae")
    assert problems(pipeline) == [
        "error config-mismatch: config.json has out_channels 4, but the VAE has 16 latent channels"
    ]


@pytest.mark.parametrize("file", ["vae/config.json", "scheduler/scheduler_config.json"])
def test_a_component_without_its_config(pipeline, file):
    (pipeline / file).unlink()
    assert alarms(pipeline) == ["error bad-config"]


def test_a_scheduler_that_predicts_something_else(saved, pipeline):
    edit_json(pipeline / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    assert alarms(pipeline, like=saved) == ["warning settings-differ"]
    assert [(c.place, c.name) for c in tensorcheck.diff(saved, pipeline).changes] == [
        ("unet/", "scheduler.prediction_type")
    ]


@pytest.mark.parametrize(("source", "component"), [("vae", "text_encoder"), ("text_encoder", "vae")])
def test_a_config_of_the_other_library(saved, pipeline, source, component):
    shutil.copy(pipeline / source / "config.json", pipeline / component)
    assert "error bad-config" in alarms(pipeline)
    assert not tensorcheck.diff(saved, pipeline).passed
