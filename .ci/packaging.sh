# shellcheck shell=bash
# Scratch environments and tools, for the scripts that build and install the package.
checkout=$PWD
scratch=$(mktemp -d)
PATH=$PATH:$checkout/.venv/bin
trap 'rm -rf "$scratch"' EXIT

step() { printf '\n--- %s (%d s in)\n' "$1" "$SECONDS"; }

# An environment that borrows PyTorch from .venv. Its .pth files are not read there, so Tilewright does not come along.
borrow_torch() {
  "${PYTHON:-python3}" -m venv --without-pip "$scratch/$1"
  .venv/bin/python -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' \
    >"$(echo "$scratch/$1"/lib/python*/site-packages)/borrowed.pth"
}

install_in() { "$scratch/$1/bin/python" -m pip install --quiet --no-warn-conflicts "${@:2}"; }

run_outside_checkout() { (cd "$scratch" && "$scratch/$1/bin/python" -I "$checkout/.ci/$2" "${@:3}"); }

scripts/require micromamba
tools=${TILEWRIGHT_CI_TOOLS:-$checkout/build/ci-tools}
[ -x "$tools/bin/ccache" ] || micromamba create --quiet --yes --prefix "$tools" --channel conda-forge actionlint shellcheck ccache
