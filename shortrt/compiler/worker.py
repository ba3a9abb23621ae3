"""The child process: one job in on standard input, one .vmfb or exception out on standard output."""

import json
import os
import pickle
import sys
from pathlib import Path

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.compiler.pipeline import Failed, Pipeline, set_flags
from shortrt.compiler.process import STAGE, Job
from shortrt.compiler.sources import plain_text
from shortrt.errors import Error


def main() -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    job = pickle.load(sys.stdin.buffer)
    result: bytes | Error | None
    try:
        result = _compile(job)
    except Failed:
        result = None
    except Error as error:
        result = error
    pickle.dump(result, answer)
    answer.close()
    os._exit(0)


def _announce(stage: str) -> None:
    os.write(2, STAGE + stage.encode() + b"\n")


def _compile(job: Job) -> bytes:
    _announce("reading flags")
    set_flags(job.flags)
    pipeline = Pipeline()
    content = job.source.content
    names = None
    if job.source.form == "onnx":
        from shortrt.compiler.onnx_import import import_onnx

        _announce("importing")
        imported = import_onnx(content, job.shapes or None, job.recipe)
        data, names = imported.mlir, (imported.input_names, imported.output_names)
    else:
        _announce("parsing")
        data = content.read_bytes() if isinstance(content, Path) else content
    text = not data.startswith(b"ML\xefR")
    module = pipeline.parse(plain_text(data) if text else data, job.source.name, text=text)
    _announce("compiling")
    if job.target is None:
        pipeline.advance("end")
        return pipeline.serialize()
    with pipeline.context, ir.Location.unknown():
        signatures = {}
        for name, f in irtools.exports(module).items():
            t = irtools.function_type(f)
            def spell(t):
                s = str(t)
                if s.startswith("!torch."):
                    import re
                    m = re.match(r"!torch.v?tensor<\[(.*)\],(.*)>", s)
                    return "tensor<" + "".join(d + "x" for d in m[1].split(",") if d) + m[2] + ">"
                return s
            ins = [dict(name=names[0][i] if names else irtools.value_of(irtools.attributes_at(f, "arg_attrs", i), "iree.abi.name"), type=spell(x), effect="write" if "iree.abi.output" in irtools.attributes_at(f, "arg_attrs", i) or str(x).startswith(("!hal", "!torch.tensor")) else "clobber") for i, x in enumerate(t.inputs)]
            outs = [dict(name=names[1][i] if names else None, type=spell(x), aliases=None) for i, x in enumerate(t.results)]
            for i in range(len(ins)):
                o = irtools.value_of(irtools.attributes_at(f, "arg_attrs", i), "iree.abi.output")
                if o is not None:
                    outs[o]["aliases"] = i
            if len({o["type"].startswith("tensor") for o in outs}) == 2 and not names:
                f.attributes["iree.abi.model"] = ir.StringAttr.get("sync")
            signatures[name] = dict(version=1, inputs=ins, outputs=outs, stateful=True, small=False, parameters=[])
        pipeline.advance("input")
        pipeline.advance("stream")
        for name, f in irtools.exports(module).items():
            old = {a.name: a.attr for a in f.attributes["iree.reflection"]} if "iree.reflection" in f.attributes else {}
            old["shortrt.signature"] = ir.StringAttr.get(json.dumps(signatures[name.removesuffix("$async")]))
            f.attributes["iree.reflection"] = ir.DictAttr.get(old)
        pipeline.advance("end")
    return pipeline.serialize()
