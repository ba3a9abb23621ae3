"""Architectures for audio. Where a usual size has no options, it is the configuration's own, the base model."""

from architectures.definition import OLDER_FIRST, UNFUSED_ATTENTION, Architecture, Input, Size, from_transformers

_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
_FEATURES = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
_WAVE_LAYER = _LAYER | _FEATURES | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
_WAVE = Input("input_values", ("batch", "samples"))
_SAMPLES = {"batch": (2, 3, 1), "samples": (160, 231, 97)}
_SECONDS = {"batch": (2, 1), "samples": (80000, 160000)}
_FRAMES = {"batch": (2, 3, 1), "frames": (14, 9, 21), "features": (10,)}
_MANY_FRAMES = {"batch": (2, 1), "frames": (500, 1000), "features": (80,)}

ARCHITECTURES = [
    Architecture(
        "conv_group_norm",
        "audio:ConvGroupNorm",
        (Input("x", ("batch", "features", "frames")),),
        Size({"features": 10, "width": 16, "layers": 2}, _FRAMES),
        Size({"features": 80, "width": 512, "layers": 6}, _MANY_FRAMES),
        {"batch": 8, "frames": 1000},
    ),
    Architecture(
        "gru",
        "audio:BidirectionalGru",
        (Input("x", ("batch", "frames", "features")),),
        Size({"features": 10, "width": 16, "layers": 1}, _FRAMES),
        Size({"features": 80, "width": 512, "layers": 3}, _MANY_FRAMES),
        {"batch": 8},
        OLDER_FIRST,
    ),
    Architecture(
        "wavenet",
        "audio:WaveNet",
        (Input("x", ("batch", 1, "samples")),),
        Size({"width": 8, "layers": 2}, _SAMPLES),
        Size({"width": 64, "layers": 20}, {"batch": (2, 1), "samples": (16000, 32000)}),
        {"samples": 80000},
    ),
    from_transformers(
        "whisper_encoder",
        "transformers.models.whisper.modeling_whisper:WhisperEncoder",
        (Input("input_features", ("batch", 80, "frames")),),
        Size(
            {
                "d_model": 32,
                "encoder_layers": 1,
                "encoder_attention_heads": 4,
                "encoder_ffn_dim": 48,
                "max_source_positions": 20,
            },
            {"batch": (2, 3, 1), "frames": (40,)},
        ),
        Size({}, {"batch": (2, 1), "frames": (3000,)}),
        {"batch": 4},
    ),
    from_transformers(
        "wav2vec2", "Wav2Vec2ForCTC", (_WAVE,), Size(_WAVE_LAYER, _SAMPLES), Size({}, _SECONDS), {"batch": 4}, "logits"
    ),
    from_transformers(
        "conformer",
        "Wav2Vec2ConformerModel",
        (_WAVE,),
        Size(_WAVE_LAYER | UNFUSED_ATTENTION | {"conv_depthwise_kernel_size": 7, "max_source_positions": 64}, _SAMPLES),
        Size(UNFUSED_ATTENTION, _SECONDS),
        {"batch": 4},
    ),
    from_transformers(
        "ast",
        "ASTForAudioClassification",
        (Input("input_values", ("batch", "frames", "features")),),
        Size(_LAYER | {"max_length": 46, "num_mel_bins": 36}, {"batch": (2, 3, 1), "frames": (46,), "features": (36,)}),
        Size({"num_labels": 527}, {"batch": (2, 1), "frames": (1024,), "features": (128,)}),
        {"batch": 4},
        "logits",
    ),
    Architecture(
        "vocoder",
        "audio:Vocoder",
        (Input("spectrogram", ("batch", 80, "frames")),),
        Size(
            {"width": 32, "rates": [4, 2], "windows": [3, 7], "dilations": [1, 3]},
            {"batch": (1, 2, 3), "frames": (14, 9, 21)},
        ),
        Size(
            {"width": 128, "rates": [8, 8, 2, 2], "windows": [3, 7, 11], "dilations": [1, 3, 5]},
            {"batch": (1, 2), "frames": (172, 50)},
        ),
        {"frames": 860},
        OLDER_FIRST,
    ),
    Architecture(
        "voice_activity",
        "audio:VoiceActivity",
        (Input("chunk", ("batch", "samples")), Input("state", (2, "batch", "width"))),
        Size({"window": 64, "width": 32}, {"batch": (1, 3, 5), "samples": (144,), "width": (32,)}),
        Size({"window": 256, "width": 128}, {"batch": (1, 3), "samples": (576,), "width": (128,)}),
        {"batch": 256},
        OLDER_FIRST,
    ),
]
