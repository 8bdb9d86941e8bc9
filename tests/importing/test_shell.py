"""The shell that executes nothing, against bash itself."""

import shutil
import subprocess

import pytest

from pipesim import ScenarioError
from pipesim.importing.shell.interpreter import Shell

SCRIPTS = r"""
A=1; B="x  y"; C='$A'; show $A $B "$B" $C "$C" \$A a\ b "" ''$E "$E" $E a#b # comment
--
A=a; B=b; C=c; D=$A/$B-$C.x; show $D $A/$B-$C/x ${A}_$B "$A"b$C_$A $ a$ "a$" "it's" 'say "x"'
--
show ${U:-1} ${U-"a b"} "${U:-"c d"}" ${U:-e f} ${U:+no} ${U:=5} $U ${U:+--x $U} ${V:-${W:-7}}
E=; show "${E-unset}" "${E:-empty}" "${E+set}" ${#U}; : "${P:=4}" ${Q=2}; show $P $Q
--
F=/a/b/model.tar.gz; show ${F##*/} ${F#*/} ${F%.*} ${F%%.*} ${F/a/X} ${F//a/X} ${F//[ab]/} ${F:3:1}
S=Llama-7B; show ${S,,} ${S^^} ${S,} ${S%B} ${S: -2} ${S/#L/l} ${S/%B/b} ${F//\//_} ${S:0:-1}
N=S; show ${!N} ${!N:-x}
--
A=6; B=4; show $((A*B+1)) $(( ($A + 2) / B )) $((-7/2)) $((-7%2)) $((2**3**2)) $[A-1] $((1<<4|1))
show $((A>B?A:B)) $((A==6&&B!=4)) $((010+0x10+10#08)) $((U+1)) $((!A)) $((9223372036854775807+1))
((A+=2, B++)); let C=A*2 "D = C / 3"; E="A+B"; show $A $B $C $D $((E*2)) $((0&&A++)) $((--A)) $A
declare -i I=3*4; show $I $(( ${A} * $((B + 1)) )) $((1?2:1/0))
--
A=(--x 1 "b c"  # it's a comment (really)
   # --gone 2
   $U --y=$((1+1)) '(t|)*2'); A+=(z); A[1]=2
show "${A[@]}" ${A[*]} "${A[*]}" $A ${#A[@]} "${A[@]:1:2}" "${A[-1]}" "p${A[@]}q" ${!A[@]}
E=(); show "${E[@]}" ${#E[@]}; S="${A[@]} more"; show $S; i=1; show ${A[i+1]} ${A[$i]} $((A[1]*3))
--
declare -A L=([7b]=32 ["13b"]=40); L[70b]=80; K=13b; show ${L[$K]} ${L[70b]} ${L[x]:-none}
--
S="--a 1 \
   --b 2"; S+=" --c"; S="$S
--d"; show $S \
  --e\
f \
  # --g 1 \
true
--
A=1 B=2
C=3 D=4 # two
if [ $A -lt $B ]; then show $C $D; fi
A=5 true; show $A
--
A=x; N=4
if [ $A == "x" -a -z "$U" ]; then show 1; fi
if [ "$A" = y -o $N -ge 4 ]; then show 2; fi
if [ $U = x ]; then show 3; elif [ ! -n "$U" ]; then show 4; else show 5; fi
if [ -z $U ]; then show 6; fi; if [ -n $U ]; then show 7; fi; [ $U -eq 0 ] || show 8
[[ $A == x* && ( $N -gt 5 || -z $U ) ]] && show 9 || show 10
[[ abc == "a*" ]] || show 11; [[ $U -eq 0 ]] && show 12; test $N != 4 || show 13
[[ size-70b =~ ([0-9]+)b$ ]] && show ${BASH_REMATCH[1]}
if (( N % 2 == 0 )); then show 14; fi; if ! false; then show 15; fi; T=true; if $T; then show 16; fi
false; show $?; [[ -v A ]] && show 17; [[ ! $A ]] || show 18
--
for S in 7b 13B "x y" other; do
  case "$S" in
    7b|7B) show small ;;
    1[0-9][bB]) show medium ;&
    "x y") show spaced ;;
    *) show rest
  esac
done
--
for i in {1..3} a{b,c}; do [ $i = 2 ] && continue; show $i; done
for ((i=0; i<5; i++)); do if ((i==3)); then break; fi; S+="$i,"; done; show $S
n=1; while [ $n -lt 20 ]; do n=$((n*2)); done; until ((n<5)); do ((n/=3)); done; show $n
for a in 1 2; do for b in 1 2; do show $a$b; continue 2; done; done
--
f() { local A=$1; B=$2; shift; show $# "$@" $A; return 1; show never; }
function g { f "$@" || show failed; }
A=outer; g "a b" c; show $A $B $#
set -- --tp 2 --flag
while [[ $# -gt 0 ]]; do case $1 in --tp) TP=$2; shift 2;; *) shift;; esac; done
show $TP "$@"; while getopts "a:" o; do show never; done
--
A=1; (A=2; show $A); show $A; { A=3; }; show $A; unset A; show ${A:-gone}
export B=1 C="x y"; show $B $C
--
L="Et*3|(tt|)*2,L"; CMD="show --layout '$L' \$LATE \"a b\""; LATE=1; eval $CMD; eval "X=2; show \$X"
--
N=2
read -r -d '' A <<EOF
  --x $N \
  --y "q" \$N
EOF
B=$(cat <<-END
	--z $((N*2)) it's
	END
)
IFS=, read -r -a P <<< "1,2,3"; read X Y <<< "a b c"; printf -v Z "%s-%d" a 3
show $A $B ${P[1]} "$Y" $Z $'a\tb'
--
show --a `# why` --b \
  `# --c 1` \
  --d; if [[ "${BASH_SOURCE[0]}" == "$0" || -z $BASH_SOURCE ]]; then show e; fi
--
show a 2>&1 b >>/dev/stdout c; show d | cat; true && show e &>/dev/stdout
"""


def commands(script, **files):
    started = []

    def start(words):
        started.append([shell.ledger.shown(word) for word in words])
        return words[0] == "show"

    shell = Shell(start, files.get, {})
    shell.run_script(shell.cleaned(script), "train.sh")
    return started, shell


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("script", SCRIPTS.split("\n--\n"), ids=lambda text: text[:12].strip())
def test_commands_get_the_arguments_that_bash_passes(script, tmp_path):
    show = r"""show() { printf '%s\037' show "$@"; printf '\036'; }"""
    bash = [shutil.which("bash"), "--norc", "-c", f"{show}\n{script}"]
    output = subprocess.run(bash, capture_output=True, text=True, env={}, cwd=tmp_path).stdout
    expected = [line.split("\037")[:-1] for line in output.split("\036")[:-1]]
    assert expected
    assert commands(script)[0] == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("N=$(nproc); M=$((N*2)); show $M x`date`", ["$N", "x`date`"]),
        ("N=1; M=2; if [ -f x ]; then N=3; fi; show $N $M", ["$N", "2"]),
        ("G=$(gpus); if [ $G -gt 4 ]; then N=2; else N=1; fi; show $N", ["$G"]),
        ("if [ -f x ]; then N=2; else N=2; fi; show $N", ["2"]),
        ("N=1; [ -d x ] || { N=2; exit 1; }; show $N", ["1"]),
        ('A="--n 1"; [ -d x ] && A="--load x $A"; show $A', ["--load=$A", "--n", "1"]),
        ("A=(--n 1); probe && A+=(--n 2); show ${A[@]}", ["--n=$A"]),
        ("N=0; for h in $(hosts); do N=$((N+1)); done; show $N", ["$h"]),
        ("N=0; while read h; do ((N++)); done < hosts; show $N", ["$N"]),
        ("D=<path to data>\nN=2; show $D $N", ["$D", "2"]),
    ],
)
def test_what_only_running_could_tell_is_carried_by_name(script, expected):
    assert commands(script)[0][-1][1:] == expected


def test_files_that_a_script_writes_are_kept_in_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = """N=4
    mkdir -p d && cat <<EOF > d/a.json
{"n": $N}
EOF
    echo x > b; echo y >> b
    sed "s/SIZE/$N/" template | sed -e 's|X|1|g' > c
    cat <<'EOF' | tee e
$N
EOF
    """
    written = commands(script, template="SIZE X X\n")[1].written
    assert written == {"a.json": '{"n": 4}\n', "b": "x\ny\n", "c": "4 1 1\n", "e": "$N\n"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "script",
    [
        "while true; do :; done",
        "A=x; while :; do A=$A$A; done",
        "A=(x); while :; do A+=(${A[@]}); done",
        "show {1..999999999}",
        pytest.param("a|" * 1000, id="a|a|a"),
        "A=aaaaaaaaaa; while :; do A=${A//a/$A}; done",
        "echo x > f; while :; do cat f f > f; done",
    ],
)
def test_a_script_that_never_ends_is_stopped(script, monkeypatch):
    monkeypatch.setattr("pipesim.limits.SCRIPT_STEPS", 2000)
    with pytest.raises(ScenarioError, match="limit of 2,000 steps"):
        commands(script)
