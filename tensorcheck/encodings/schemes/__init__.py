"""Schemes, which recognise the sibling tensors of a quantised weight in any format, and fold them into one tensor."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import takewhile

from tensorcheck.encodings.schemes import awq, bitsandbytes, fp4, gguf, gptq, mlx, packed, scaled
from tensorcheck.encodings.schemes.declaration import Config
from tensorcheck.encodings.schemes.layer import LacksError, LayerTensors, MisfitError, Scheme, UnknownError
from tensorcheck.encodings.weights import QuantisedWeights, may_be_codes
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Tensor

SCHEMES = [
    gptq.SCHEME,
    awq.SCHEME,
    bitsandbytes.FOUR_BITS,
    bitsandbytes.EIGHT_BITS,
    packed.SCHEME,
    scaled.SCHEME,
    fp4.SCHEME,
    fp4.BLOCKS,
    mlx.SCHEME,
]
# Each is searched for in the last part of a name.
OF_QUANTISATION = re.compile(r"scale|zero|quant|absmax|shift|lookup|bitmask|SCB|^meta$")
OF_ACTIVATIONS = re.compile(r"^(input|output|[qkv]|kv|prob|act\w*)_(global_)?(scale|zero_point)$|^scale_input$")
OF_NO_SCHEME = re.compile(r"(?<!quant_)bias\Z|lora_|\A(input|output)_quantizer\.")  # in the rest of a name
MIN_CODES = 64
IN_OTHER_FILES = "siblings that are in other files"
MISFIT = "No loader can use this layer. Quantise it again, or fetch the files again if they are of two saves."


def fold(
    tensors: Mapping[str, Tensor], config: Config, read: Callable[[Tensor], bytes], is_whole: bool
) -> QuantisedWeights:
    """Finds the quantised weights. Unless the checkpoint `is_whole`, a missing sibling may lie in another file."""
    search = _SchemeSearch(tensors, config, read, is_whole)
    schemes = [scheme for scheme in SCHEMES if config.method in ("", *scheme.methods)]
    if config.method == "gguf":
        schemes = [gguf.SCHEME]
    for scheme in schemes:
        signed = (name for name in tensors if name.endswith(scheme.signs))
        stems = (name.removesuffix(sign) for name in signed for sign in scheme.signs if name.endswith(sign))
        for stem in dict.fromkeys(stems):
            search.try_layer(scheme, stem)
    if config.method != "gguf":  # whose types say all that there is to know
        search.judge_the_rest(is_known=bool(schemes))
    return search.found


class _SchemeSearch:
    def __init__(self, tensors: Mapping[str, Tensor], config: Config, read: Callable[[Tensor], bytes], is_whole: bool):
        self.tensors, self.config, self.read, self.is_whole = tensors, config, read, is_whole
        self.found, self.claimed = QuantisedWeights(), set[str]()
        self.names, self.widths = sorted(tensors), cache(self._widths)
        self.with_scales = set[str]()  # the modules in which a name tells of quantisation
        for name in tensors:
            module, _, last = name.rpartition(".")
            if OF_ACTIVATIONS.search(last):
                self.found.of_activations.add(name)
            elif OF_QUANTISATION.search(last):
                self.with_scales.add(module)

    def try_layer(self, scheme: Scheme, stem: str) -> None:
        layer = LayerTensors(stem, self.tensors, self.config, self.read, self.widths)
        flaw = reason = None
        try:
            weight = scheme.fold(layer)
        except LacksError as lack:
            weight, own = None, next((tensor.name for tensor in layer.taken.values()), None)
            flaw = Flaw(
                Breach.MISSING_SIBLING, f"{'It needs' if own else 'The layer lacks'} {lack}, which is missing", own
            )
            reason = None if self.is_whole else IN_OTHER_FILES
        except MisfitError as misfit:
            weight, flaw = None, Flaw(Breach.BAD_SCALE, str(misfit), misfit.tensor.name, advice=MISFIT)
        except UnknownError as unknown:
            weight, reason = None, str(unknown)
        names = {tensor.name for tensor in layer.taken.values()}
        if not (weight or flaw or reason) or not names.isdisjoint(self.claimed):
            return
        if self.config.unknown:
            weight, reason = None, self.config.unknown
            self.found.unknown.add(reason)
        elif foreign := next(self._foreign_tensors(layer, is_folded=bool(weight)), None):
            weight, reason = None, f"a scheme with `{foreign}`"
        self.claimed |= names
        if weight:
            self.found.add(weight)
            return
        if not reason and flaw and flaw not in self.found.flaws:
            self.found.flaws.append(flaw)
        if codes := layer.taken.get("codes"):
            self.found.undecoded[codes.name] = reason

    def _foreign_tensors(self, layer: LayerTensors, is_folded: bool) -> Iterator[str]:
        """Gives the layer's tensors that the scheme does not understand, since another may use the same names too."""
        start = layer.stem.removesuffix("weight")
        known = {tensor.name for tensor in layer.taken.values()}
        if not is_folded:  # so that it has not come to all of them, and the layer may be of another scheme
            stems = start, f"{start}weight", layer.stem
            known |= {stem + end for other in SCHEMES for end in (*other.signs, *other.others) for stem in stems}
        places = range(bisect_left(self.names, start), len(self.names))
        for name in takewhile(lambda name: name.startswith(start), map(self.names.__getitem__, places)):
            rest = name.removeprefix(start)
            is_own = bool(start) or "." not in rest or rest.startswith("weight.")
            if is_own and not (name in known or name in self.found.of_activations or OF_NO_SCHEME.search(rest)):
                yield rest.lstrip("._")

    def _widths(self) -> set[int]:
        plain = (t for name, t in self.tensors.items() if t.shape and name.endswith(".weight"))
        return {tensor.shape[-2 if tensor.dtype.is_integer and len(tensor.shape) > 1 else -1] for tensor in plain}

    def judge_the_rest(self, is_known: bool) -> None:
        """Sorts the codes that no scheme took: of an unknown one, without any of their siblings, or plain numbers."""
        found, method = self.found, self.config.method
        coded = {self.tensors[name].dtype for name in found.weights}
        for name, tensor in self.tensors.items():
            module, _, last = name.rpartition(".")
            if name in self.claimed or OF_QUANTISATION.search(last.removesuffix("_quantized")):
                continue
            if not may_be_codes(tensor) or not (
                tensor.dtype.bits <= 8 or tensor.dtype.is_integer or method == "bitsandbytes"
            ):
                continue
            has_scales = module in self.with_scales or module.rpartition(".")[0].endswith("weight")
            if is_known and method and self.config.unknown:
                found.undecoded[name] = self.config.unknown
                found.unknown.add(self.config.unknown)
            elif has_scales or (method and not is_known):
                found.undecoded[name] = f"the scheme {method}" if method else "an unknown scheme"
            elif last == "weight" and (method or tensor.dtype in coded) and tensor.count >= MIN_CODES:
                found.undecoded[name] = None if self.is_whole else IN_OTHER_FILES
                if self.is_whole:
                    found.flaws.append(Flaw(Breach.MISSING_SIBLING, "It holds quantised codes, and has no scale", name))
