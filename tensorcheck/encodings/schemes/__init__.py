"""Schemes, which recognise the sibling tensors of a quantised weight in any format, and fold them into one tensor."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from tensorcheck.encodings.schemes import awq, bitsandbytes, fp4, gptq, mlx, packed, scaled
from tensorcheck.encodings.schemes.layer import Config, LacksError, Layer, MisfitError, Scheme, UnknownError
from tensorcheck.encodings.weights import QuantisedWeights, may_be_codes
from tensorcheck.records import Flaw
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
OF_A_SCHEME = re.compile(
    r"^(qzeros|scales|SCB|global_scale|weight_(scale(_inv|_2)?|zero_point|global_scale))$|_scale(s|_inv)$"
)
MIN_CODES = 64
MISFIT = "No loader can use this layer. Quantise it again, or fetch the files again if they are of two saves."


def fold(
    tensors: Mapping[str, Tensor], config: Config, read: Callable[[Tensor], bytes], is_whole: bool
) -> QuantisedWeights:
    """Unless the checkpoint `is_whole`, a sibling that is missing may lie in another file."""
    search = _SchemeSearch(tensors, config, read, is_whole)
    schemes = [scheme for scheme in SCHEMES if config.method in ("", *scheme.methods)]
    for scheme in schemes:
        signed = (name for name in tensors if name.endswith(scheme.signs))
        stems = (name.removesuffix(sign) for name in signed for sign in scheme.signs if name.endswith(sign))
        for stem in dict.fromkeys(stems):
            search.try_layer(scheme, stem)
    search.judge_the_rest(is_known=bool(schemes))
    return search.found


class _SchemeSearch:
    def __init__(self, tensors: Mapping[str, Tensor], config: Config, read: Callable[[Tensor], bytes], is_whole: bool):
        self.tensors, self.config, self.read, self.is_whole = tensors, config, read, is_whole
        self.found, self.claimed = QuantisedWeights(), set[str]()
        self.extras: dict[str, list[str]] = defaultdict(list)  # the last parts that tell of quantisation, by modules
        for name in tensors:
            module, _, last = name.rpartition(".")
            if OF_ACTIVATIONS.search(last):
                self.found.of_activations.add(name)
            elif OF_QUANTISATION.search(last):
                self.extras[module].append(last)

    def try_layer(self, scheme: Scheme, stem: str) -> None:
        layer = Layer(stem, self.tensors, self.config, self.read)
        flaw = reason = None
        try:
            weight = scheme.fold(layer)
        except LacksError as lack:
            weight, own = None, next((tensor.name for tensor in layer.taken.values()), None)
            flaw = Flaw("missing-sibling", f"{'It needs' if own else 'The layer lacks'} {lack}, which is missing", own)
            reason = None if self.is_whole else "siblings that are in other files"
        except MisfitError as misfit:
            weight, flaw = None, Flaw("bad-scale", str(misfit), misfit.tensor.name, advice=MISFIT)
        except UnknownError as unknown:
            weight, reason = None, str(unknown)
        names = {tensor.name for tensor in layer.taken.values()}
        if not (weight or flaw or reason) or not names.isdisjoint(self.claimed):
            return
        if foreign := next(self._foreign_extras(stem, names), None):
            weight, reason = None, f"a scheme with `{foreign}`"
        self.claimed |= names
        if weight:
            self.found.add(weight)
            return
        if not reason and flaw and flaw not in self.found.flaws:
            self.found.flaws.append(flaw)
        if codes := layer.taken.get("codes"):
            self.found.undecoded[codes.name] = reason

    def _foreign_extras(self, stem: str, names: set[str]) -> Iterator[str]:
        """Another scheme may use the same names, and more besides."""
        module = stem.rpartition(".")[0]
        others = (last for last in self.extras.get(module, ()) if f"{module}.{last}".lstrip(".") not in names)
        return (last for last in others if not OF_A_SCHEME.search(last))

    def judge_the_rest(self, is_known: bool) -> None:
        """Codes that no scheme took are of an unknown one, or have lost all their siblings, or are plain numbers."""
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
            has_scales = module in self.extras or module.rpartition(".")[0].endswith("weight")
            if has_scales or (method and not is_known):
                found.undecoded[name] = f"the scheme {method}" if method else "an unknown scheme"
            elif last == "weight" and (method or tensor.dtype in coded) and tensor.count >= MIN_CODES:
                found.undecoded[name] = None if self.is_whole else "siblings that are in other files"
                if self.is_whole:
                    found.flaws.append(Flaw("missing-sibling", "It holds quantised codes, and has no scale", name))
