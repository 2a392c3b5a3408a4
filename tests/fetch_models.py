"""Downloads the pretrained models that some tests need into the Hugging Face cache, unless BENCH_DATA has them.

The tests themselves download nothing.
"""

from huggingface_hub import hf_hub_download

from bench.attacks.adaptive_gan.semantic_loss import CONVNEXT_TINY
from bench.attacks.gan.features import RESNET18
from bench.targets.judges.dinov2 import DINOV2_SMALL

if __name__ == "__main__":
    for model in (CONVNEXT_TINY, DINOV2_SMALL, RESNET18):
        print(f"{model.repository}: {len(model.load_tensors())} tensors")
    for file_name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        print(hf_hub_download("microsoft/resnet-50", file_name))
    print(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))  # The revision that timm itself loads.
