"""Judges what a pickle names. It knows the usual ways of doing harm, and is no malware scanner."""

import re
from collections.abc import Iterator, Mapping

from tensorcheck.records import Breach, Flaw
from tensorcheck.words import listed

# Each is a module, or a name in one, and covers all that lies below it.
HARMS = {
    "run a program": r"os|posix|nt|subprocess|_posixsubprocess|commands|popen2|pty|webbrowser|pip|ensurepip|venv"
    r"|multiprocessing\.(context\.\w*Process|util|spawn|popen_\w+)|platform\._?(popen|syscmd\w+)|distutils|setuptools"
    r"|_?ctypes|cffi|_?signal|_osx_support|_aix_support|uuid\._get_command_stdout|numpy\.(f2py|distutils|ctypeslib)"
    r"|_?asyncio|torch\.utils\.(collect_env|cpp_extension|bottleneck)",
    "evaluate code": r"builtins\.(eval|exec|execfile|compile|apply|__import__|breakpoint|globals|locals|vars)|sys|runpy"
    r"|importlib|_frozen_importlib\w*|_?imp|zipimport|pkgutil|pydoc|code|codeop|pdb|bdb|timeit|trace|c?[Pp]rofile|doctest"
    r"|idlelib|marshal|(_?pickle|dill(\._dill)?|cloudpickle|joblib)\.(loads?|_?Unpickler)|types\.(Code|Function)Type"
    r"|dill\._?dill\._(create_(function|code)|eval_repr|import_module)|yaml\.(unsafe_|full_)?load"
    r"|([\w.]+\.)?cloudpickle[\w.]*\.(_make_(skel_)?func\w*|_builtin_type|(dynamic_)?subimport)|sympy\.[\w.]*sympify"
    r"|numpy\.testing|pandas\.[\w.]*(eval|read_\w+)|torch\.(hub|(serialization\.|jit\.(_serialization\.)?)?load)"
    r"|torch\.(_dynamo\.guards|_inductor\.codecache)|.*\.__(globals|builtins|subclasses|import|code|getattribute)__",
    "open a file": r"builtins\.(open|file)|_?io\.(open|open_code|FileIO)|codecs\.open|shutil|tempfile|fileinput"
    r"|linecache|gzip|bz2|lzma|tarfile|zipfile|shelve|dbm|_?sqlite3\.connect|mmap|logging\.(FileHandler|handlers|config)"
    r"|dill\._?dill\._create_filehandle|torch\.((serialization\.)?save|from_file)"
    r"|pathlib\.[\w.]*Path\.(open|(read|write)_\w+|unlink|rmdir|rename|replace|touch|chmod|\w+link_to)"
    r"|numpy\.([\w.]+\.)?(load|loadtxt|genfromtxt|fromfile|tofile|save|savez|savetxt|DataSource)",
    "open a socket": r"_?socket|socketserver|_?ssl|http\.(client|server)|urllib\.request|urllib3|requests|httpx|aiohttp"
    r"|ftplib|smtplib|imaplib|poplib|telnetlib|xmlrpc|paramiko",
}
HARMLESS = r"(os|posix|nt)\.(stat_result|terminal_size|PathLike|fspath|path\.\w+)|_?signal\.Signals|ctypes\.c_\w+"
WEIGHTS_ONLY = (  # what `torch.load(weights_only=True)` accepts, after `import torch` alone
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(bytearray|set|complex)"
    r"|torch\.(nn\.parameter\.Parameter|serialization\._get_layout|Size|device|_tensor\._rebuild_from_type_v2)"
    r"|torch\.((cuda\.)?(sparse\.)?|storage\.)\w*(Tensor|Storage)"
    r"|torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|(q|sparse_|nested_)tensor|wrapper_subclass"
    r"|meta_tensor_no_storage|device_tensor_from_(numpy|cpu_tensor))"
    r"|torch\.(q?u?int|b?float|complex|bool|bits|per_(tensor|channel)_)\w*"
)
MAX_SHOWN = 20
MAX_PROTOCOL = 3
TOO_NEW = "Since PyTorch 2.6 that is the default. Save without `pickle_protocol`, or load with `weights_only=False`."
REFUSED = (
    "Since PyTorch 2.6 that is the default. If you trust the file, load it with `weights_only=False`, or allow these "
    "with `torch.serialization.add_safe_globals`."
)


def harms(names: Mapping[str, int]) -> Iterator[Flaw]:
    """Gives a flaw for each harm that the names could do.

    `names` has the length of the module's name in each. What follows it may lead into another module.
    """
    patterns = {harm: re.compile(rf"({pattern})(\.|\Z)") for harm, pattern in HARMS.items()}
    found: dict[str, list[str]] = {}
    for name, module_length in names.items():
        tails = [name, *(name[dot.end() :] for dot in re.finditer(r"\.(?=.*\.)", name) if dot.start() >= module_length)]
        for harm, pattern in patterns.items():
            if any(pattern.match(tail) and not re.fullmatch(HARMLESS, tail) for tail in tails):
                found.setdefault(harm, []).append(re.sub(r"\A(posix|nt)\.", "os.", name))
                break
    for harm, culprits in found.items():
        yield Flaw(Breach.UNSAFE_PICKLE, f"Loading it would {harm}: its pickle names {listed(culprits)}")


def refusals(names: Mapping[str, int], protocol: int) -> Iterator[Flaw]:
    if protocol > MAX_PROTOCOL:
        problem = f"`torch.load(weights_only=True)` refuses the pickle protocol {protocol}"
        yield Flaw(Breach.UNSAFE_PICKLE, problem, severity="note", advice=TOO_NEW)
    if refused := [name for name in names if not re.fullmatch(WEIGHTS_ONLY, name)]:
        shown = ", ".join(refused) if len(refused) <= MAX_SHOWN else f"{', '.join(refused[:MAX_SHOWN])} and more"
        yield Flaw(
            Breach.UNSAFE_PICKLE, f"`torch.load(weights_only=True)` refuses {shown}", severity="note", advice=REFUSED
        )
