"""Architectures for images. Where a usual size has no options, it is the configuration's own, the base model."""

from typing import Any

from architectures.definition import OLDER_FIRST, UNFUSED_ATTENTION, Architecture, Input, Size, from_transformers

_PIXELS = (Input("pixel_values", ("batch", 3, "height", "width")),)
_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
_LARGE = {"batch": 8}
_FEW_MOBILE_BLOCKS = [
    (3, 16, 16, 1, False, False),
    (3, 48, 24, 2, False, False),
    (5, 72, 24, 2, True, True),
    (5, 72, 24, 1, True, True),
]
# Those of MobileNetV3-Large.
_MOBILE_BLOCKS = [
    (3, 16, 16, 1, False, False),
    (3, 64, 24, 2, False, False),
    (3, 72, 24, 1, False, False),
    (5, 72, 40, 2, True, False),
    *[(5, 120, 40, 1, True, False)] * 2,
    (3, 240, 80, 2, False, True),
    (3, 200, 80, 1, False, True),
    *[(3, 184, 80, 1, False, True)] * 2,
    (3, 480, 112, 1, True, True),
    (3, 672, 112, 1, True, True),
    (5, 672, 160, 2, True, True),
    *[(5, 960, 160, 1, True, True)] * 2,
]


def _any_image(**options: Any) -> Size:
    return Size(options, {"batch": (2, 3, 1), "height": (32, 48, 64), "width": (40, 24, 56)})


def _one_image(**options: Any) -> Size:
    """For a network with a table of positions or a grid of windows, in which only the batch can vary."""
    return Size({"image_size": 32} | options, {"batch": (2, 5, 1), "height": (32,), "width": (32,)})


def _usual(side: int = 224, **options: Any) -> Size:
    return Size(options, {"batch": (2, 1), "height": (side,), "width": (side,)})


def _photo(side: int, **options: Any) -> Size:
    """One image, of any size that 32 divides."""
    return Size(options, {"batch": (1, 2), "height": (side, 96), "width": (side, 128)})


def _thumbnail(**options: Any) -> Size:
    return Size(options, {"batch": (1, 2, 3), "height": (64, 96, 32), "width": (96, 64, 128)})


def _video(name: str, is_factored: bool) -> Architecture:
    return Architecture(
        name,
        "classifiers:VideoResNet",
        (Input("clip", ("batch", 3, "frames", "side", "side")),),
        Size({"widths": [8, 16]}, {"batch": (1, 2, 3), "frames": (4, 7, 6), "side": (16,)}),
        Size({"widths": [64, 128, 256, 512]}, {"batch": (1, 2), "frames": (8, 4), "side": (112,)}),
        {"frames": 32},
        OLDER_FIRST,
        {"is_factored": is_factored},
    )


def _depth(side: int, width: int, layers: int, necks: list[int], fusion: int) -> Size:
    """Depth Anything, which is DPT's decoder on four layers of DINOv2."""
    body = {"model_type": "dinov2", "hidden_size": width, "num_hidden_layers": layers, "image_size": side}
    body |= {"num_attention_heads": max(2, width // 64), "reshape_hidden_states": False}
    taps = {"out_indices": [layers * quarter // 4 for quarter in (1, 2, 3, 4)]}
    options = {"reassemble_hidden_size": width, "neck_hidden_sizes": necks, "fusion_hidden_size": fusion}
    return Size({"backbone_config": body | taps, **options}, {"batch": (1, 2, 3), "height": (side,), "width": (side,)})


ARCHITECTURES = [
    from_transformers(
        "resnet",
        "ResNetForImageClassification",
        _PIXELS,
        _any_image(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10),
        _usual(num_labels=1000),
        _LARGE,
        "logits",
    ),
    from_transformers(
        "regnet",
        "RegNetModel",
        _PIXELS,
        _any_image(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8),
        _usual(),
        _LARGE,
        "last_hidden_state pooler_output",
    ),
    from_transformers(
        "convnext",
        "ConvNextModel",
        _PIXELS,
        _any_image(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
        _usual(),
        _LARGE,
        "last_hidden_state pooler_output",
    ),
    Architecture(
        "mobilenet",
        "classifiers:MobileNet",
        _PIXELS,
        _any_image(stages=[(3, 16, 1, 2), (3, 24, 2, 2)], features=48),
        _usual(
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
        _LARGE,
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
        _usual(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280),
        _LARGE,
    ),
    from_transformers(
        "vit",
        "ViTForImageClassification",
        _PIXELS,
        _one_image(**_LAYER, patch_size=8, num_labels=10),
        _usual(num_labels=1000),
        _LARGE,
        "logits",
    ),
    from_transformers(
        "swin",
        "SwinModel",
        _PIXELS,
        _one_image(embed_dim=16, depths=[2, 1], num_heads=[2, 4], window_size=4, **UNFUSED_ATTENTION),
        _usual(224, **UNFUSED_ATTENTION),
        _LARGE,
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
        _usual(512, num_labels=150),
        {"batch": 4},
        "logits",
    ),
    Architecture(
        "unet",
        "pixels:UNet",
        _PIXELS,
        _any_image(widths=[8, 16, 32]),
        _usual(256, widths=[64, 128, 256, 512, 1024]),
        {"batch": 4},
    ),
    Architecture(
        "super_resolution",
        "pixels:SuperResolution",
        _PIXELS,
        _any_image(width=8, layers=2),
        _usual(width=64, layers=8),
        {"batch": 4},
    ),
    Architecture(
        "mobilenet_v3",
        "classifiers:MobileNetV3",
        _PIXELS,
        _thumbnail(blocks=_FEW_MOBILE_BLOCKS, features=48),
        _photo(224, blocks=_MOBILE_BLOCKS, features=1280),
        {"batch": 16},
        OLDER_FIRST,
    ),
    Architecture(
        "shufflenet",
        "classifiers:ShuffleNet",
        _PIXELS,
        _thumbnail(stages=[(28, 2), (56, 2)], features=64),
        _photo(224, stages=[(116, 4), (232, 8), (464, 4)], features=1024),
        {"batch": 16},
        OLDER_FIRST,
    ),
    Architecture(
        "densenet",
        "classifiers:DenseNet",
        _PIXELS,
        _thumbnail(growth=8, depths=[2, 3]),
        _photo(224, growth=32, depths=[6, 12, 24, 16]),
        _LARGE,
        OLDER_FIRST,
    ),
    Architecture(
        "yolo",
        "detectors:Yolo",
        _PIXELS,
        _thumbnail(width=4, depths=[1, 1, 1, 1], classes=5),
        _photo(640, width=16, depths=[1, 2, 2, 1], classes=80),
        {"height": 1280, "width": 1280},
        OLDER_FIRST,
    ),
    Architecture(
        "ssdlite",
        "detectors:SsdLite",
        _PIXELS,
        _thumbnail(blocks=_FEW_MOBILE_BLOCKS, tap=3, extras=[32], classes=5),
        _photo(320, blocks=_MOBILE_BLOCKS, tap=13, extras=[512, 256, 256, 128], classes=91),
        _LARGE,
        OLDER_FIRST,
    ),
    Architecture(
        "deeplab",
        "pixels:DeepLab",
        _PIXELS,
        _thumbnail(blocks=_FEW_MOBILE_BLOCKS, dilated_from=3, width=16, dilations=[2, 4]),
        _photo(512, blocks=_MOBILE_BLOCKS, dilated_from=12, width=256, dilations=[6, 12, 18]),
        {"height": 1024, "width": 1024},
        OLDER_FIRST,
    ),
    from_transformers(
        "depth",
        "DepthAnythingForDepthEstimation",
        _PIXELS,
        _depth(56, 32, 4, [8, 8, 16, 16], 16),
        _depth(252, 384, 12, [48, 96, 192, 384], 64),
        {"batch": 4},
        "predicted_depth",
        OLDER_FIRST,
    ),
    Architecture(
        "diffusion_unet",
        "diffusion:DiffusionUNet",
        (
            Input("latents", ("batch", 4, "height", "width")),
            Input("step", ("batch",), "indices"),
            Input("prompt", ("batch", "tokens", "features")),
        ),
        Size(
            {"widths": [16, 32], "prompt": 24, "groups": 4, "heads": 2},
            {"batch": (1, 2, 3), "height": (8, 12, 4), "width": (12, 8, 6), "tokens": (7,), "features": (24,)},
        ),
        Size(
            {"widths": [128, 256, 384], "prompt": 512, "groups": 32, "heads": 4},
            {"batch": (1, 2), "height": (32, 16), "width": (32, 24), "tokens": (77,), "features": (512,)},
        ),
        {"height": 64, "width": 64},
        OLDER_FIRST,
    ),
    _video("video_3d", is_factored=False),
    _video("video_2plus1d", is_factored=True),
    Architecture(
        "text_detector",
        "reading:TextDetector",
        _PIXELS,
        _thumbnail(widths=[8, 16, 24, 32], depth=1, neck=16),
        _photo(416, widths=[64, 128, 256, 512], depth=2, neck=256),
        {"height": 736, "width": 1280},
        OLDER_FIRST,
    ),
    Architecture(
        "text_reader",
        "reading:TextReader",
        (Input("line", ("batch", 1, 32, "width")),),
        Size({"width": 4, "characters": 11}, {"batch": (1, 2, 3), "width": (40, 24, 56)}),
        Size({"width": 64, "characters": 97}, {"batch": (1, 2), "width": (320, 100)}),
        _LARGE,
        OLDER_FIRST,
    ),
]
