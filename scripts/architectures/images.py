"""Architectures for images. Where a realistic size has no options, it is the configuration's own, the base model."""

from typing import Any

from architectures.definition import UNFUSED_ATTENTION, Input, Size, from_torch, from_transformers

_PIXELS = (Input("pixel_values", ("batch", 3, "height", "width")),)
_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}


def _any_image(**options: Any) -> Size:
    return Size(options, {"batch": (2, 3, 1), "height": (32, 48, 64), "width": (40, 24, 56)})


def _one_image(**options: Any) -> Size:
    """For a network with a table of positions or a grid of windows, in which only the batch can vary."""
    return Size({"image_size": 32} | options, {"batch": (2, 5, 1), "height": (32,), "width": (32,)})


def _realistic(side: int = 224, **options: Any) -> Size:
    return Size(options, {"batch": (2, 1), "height": (side,), "width": (side,)})


ARCHITECTURES = [
    from_transformers(
        "resnet",
        "ResNetForImageClassification",
        _PIXELS,
        _any_image(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10),
        _realistic(num_labels=1000),
        "logits",
    ),
    from_transformers(
        "regnet",
        "RegNetModel",
        _PIXELS,
        _any_image(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8),
        _realistic(),
        "last_hidden_state pooler_output",
    ),
    from_transformers(
        "convnext",
        "ConvNextModel",
        _PIXELS,
        _any_image(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
        _realistic(),
        "last_hidden_state pooler_output",
    ),
    from_torch(
        "mobilenet",
        "MobileNet",
        _PIXELS,
        _any_image(stages=[(3, 16, 1, 2), (3, 24, 2, 2)], features=48),
        _realistic(
            stages=[
                (1, 16, 1, 1),
                (6, 24, 2, 2),
                (6, 32, 3, 2),
                (6, 64, 4, 2),
                (6, 96, 3, 1),
                (6, 160, 3, 2),
                (6, 320, 1, 1),
            ],
            features=1280,
        ),
    ),
    from_transformers(
        "efficientnet",
        "EfficientNetModel",
        _PIXELS,
        _any_image(
            width_coefficient=1.0,
            depth_coefficient=1.0,
            kernel_sizes=[3, 5],
            in_channels=[32, 16],
            out_channels=[16, 24],
            strides=[1, 2],
            num_block_repeats=[1, 1],
            expand_ratios=[1, 3],
            hidden_dim=1280,
        ),
        _realistic(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280),
    ),
    from_transformers(
        "vit",
        "ViTForImageClassification",
        _PIXELS,
        _one_image(**_LAYER, patch_size=8, num_labels=10),
        _realistic(num_labels=1000),
        "logits",
    ),
    from_transformers(
        "swin",
        "SwinModel",
        _PIXELS,
        _one_image(embed_dim=16, depths=[2, 1], num_heads=[2, 4], window_size=4, **UNFUSED_ATTENTION),
        _realistic(224, **UNFUSED_ATTENTION),
        "last_hidden_state pooler_output",
    ),
    from_transformers(
        "segformer",
        "SegformerForSemanticSegmentation",
        _PIXELS,
        _any_image(
            num_encoder_blocks=2,
            depths=[1, 1],
            sr_ratios=[2, 1],
            hidden_sizes=[16, 32],
            patch_sizes=[7, 3],
            strides=[4, 2],
            num_attention_heads=[1, 2],
            mlp_ratios=[2, 2],
            decoder_hidden_size=16,
            num_labels=5,
        ),
        _realistic(512, num_labels=150),
        "logits",
    ),
    from_torch(
        "unet", "UNet", _PIXELS, _any_image(widths=[8, 16, 32]), _realistic(256, widths=[64, 128, 256, 512, 1024])
    ),
    from_torch(
        "super_resolution", "SuperResolution", _PIXELS, _any_image(width=8, layers=2), _realistic(width=64, layers=8)
    ),
]
