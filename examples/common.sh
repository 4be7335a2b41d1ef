# shellcheck shell=bash
# Sourced by the recipes. Each sets its defaults, calls `read_arguments "$@"`, and then `train` with its flags.
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../scripts/environment.sh"

length=512 tokens_per_update=73728 max_tokens=9216
position=alibi usual_precision=fp16 precision='' gpus='' nodes=1 node_rank=0 master=localhost:29500 dry_run='' check='' time=''
folders=() more_flags=()

options_help() {
    cat << END

Usage: $(basename "$0") DATA SAVE_DIR [OPTIONS] [-- FLAGS FOR fairseq-train]
  --length L             training length (default: $length)
  --position METHOD      default: $position
  --precision P          fp16, bf16, amp or fp32 (default: $usual_precision on GPUs, fp32 on CPUs)
  --gpus N               processes on each node (default: one for each GPU, or 1 without any)
  --max-tokens N         the most that fit one GPU at a time (default: $max_tokens)
  --tokens-per-update N  over all GPUs (default: $tokens_per_update)
  --nodes N --node-rank R --master HOST:PORT    for several nodes; run it once on each
  --check                parse the flags, open the data, and estimate memory and disk, without training
  --time N               check, then time N real updates and estimate the run's hours, without writing anything
  --dry-run              only print the command
SIGTERM, SIGUSR1 or Ctrl-C saves and stops. Run the same command again to resume.
END
}

read_arguments() {
    while (($#)); do
        case $1 in
            -h | --help) show_help && options_help && exit ;;
            --length | --gpus | --max-tokens | --tokens-per-update | --nodes | --time)
                [[ ${2:-} =~ ^[1-9][0-9]{0,9}$ ]] || fail "$1 needs a whole number of at least 1"
                set_option "$1" "$2" && shift ;;
            --position | --node-rank | --master)
                [[ -n ${2:-} ]] || fail "$1 needs a value"
                set_option "$1" "$2" && shift ;;
            --precision)
                [[ ${2:-} =~ ^(fp16|bf16|amp|fp32)$ ]] || fail "--precision is fp16, bf16, amp or fp32"
                set_option "$1" "$2" && shift ;;
            --dry-run) dry_run=yes ;;
            --check) check=yes ;;
            --) more_flags=("${@:2}") && break ;;
            -*) fail "unknown option $1; flags for fairseq-train go after --" ;;
            *) folders+=("$1") ;;
        esac
        shift
    done
    ((${#folders[@]} == 2)) || fail "give DATA and SAVE_DIR; see --help"
    find_commands
    python=$(dirname "$(command -v alibi-lm)")/python
    visible_gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
    # A check with --gpus may be made where there are none, as on a login node.
    if ((visible_gpus)) || [[ -n $check && -n $gpus ]]; then precision=${precision:-$usual_precision}; fi
    gpus=${gpus:-$((visible_gpus ? visible_gpus : 1))}
    [[ $node_rank =~ ^(0|[1-9][0-9]*)$ && $node_rank -lt $nodes ]] || fail "--node-rank must be from 0 to $((nodes - 1))"
    [[ $master =~ .:[0-9]+$ ]] || fail "--master is HOST:PORT, such as node1:29500"
}

set_option() {
    local name=${1#--}
    printf -v "${name//-/_}" %s "$2"
}

# Whether the user's flags name Adam or, if they name no optimizer, the run in the save folder has Adam.
uses_adam() {
    local checkpoint optimizer
    case " ${more_flags[*]-} " in
        *" --optimizer"[\ =]"adam "*) return 0 ;;
        *" --optimizer"[\ =]*) return 1 ;;
    esac
    # The last checkpoint may be damaged or gone, while the user steps back to another.
    for checkpoint in "${folders[1]}"/checkpoint{_last,}*.pt; do
        [[ -f $checkpoint ]] && optimizer=$(optimizer_of "$checkpoint" 2> /dev/null) && break
    done
    [[ ${optimizer:-} == adam ]]
}

optimizer_of() {
    "$python" -Pc 'import pathlib, sys
from alibi_plugin.checkpoints import reading, record
state = reading.read_checkpoint(pathlib.Path(sys.argv[1]), verify=False)
print(record.settings(record.saved_cfg(state), "optimizer")["_name"])' "$1"
}

# Sets `batch` and `update_freq` so that length × batch × update_freq × all GPUs = tokens_per_update.
plan_batches() {
    ((tokens_per_update % length == 0)) || fail "--length $length does not divide the $tokens_per_update tokens of an update"
    local samples=$((tokens_per_update / length)) wanted=$gpus
    while ((nodes == 1 && samples % gpus)); do gpus=$((gpus - 1)); done
    ((samples % (gpus * nodes) == 0)) || fail "$((gpus * nodes)) GPUs can't share $samples samples evenly; change --nodes or --gpus"
    ((gpus == wanted)) || echo "Using $gpus of $wanted GPUs, since an update's $samples samples must be shared evenly."
    local share=$((samples / gpus / nodes))
    batch=$((max_tokens > length ? max_tokens / length : 1))
    while ((share % batch)); do batch=$((batch - 1)); done
    update_freq=$((share / batch))
    echo "Tokens per update: $tokens_per_update = $length long × $batch a batch × $update_freq batches × $((gpus * nodes)) GPUs"
}

train() {
    plan_batches
    local launcher=(fairseq-train) timer=(alibi-lm) flags torchrun
    if ((gpus * nodes > 1)); then
        torchrun=(torchrun --nnodes "$nodes" --node-rank "$node_rank" --nproc-per-node "$gpus"
            --master-addr "${master%:*}" --master-port "${master##*:}" -m)
        launcher=("${torchrun[@]}" fairseq_cli.train) timer=("${torchrun[@]}" alibi_plugin)
    fi
    flags=("${folders[0]}" --save-dir "${folders[1]}" --user-dir alibi_plugin --task language_modeling
        --position "$position" --tokens-per-sample "$length" --max-tokens $((batch * length))
        --update-freq "$update_freq" --required-batch-size-multiple 1 --distributed-world-size $((gpus * nodes))
        --seed 1 --no-epoch-checkpoints --save-interval-updates 1000 --keep-interval-updates 2 "$@")
    # A learned table has no positions beyond the training length, and `alibi-lm eval` scores neither of the others.
    case " $position ${more_flags[*]-} " in
        *" --add-bos-token "* | *" --output-dictionary-size"* | *" --use-sharded-state "*) ;;
        *[\ =]"learned "*) flags+=(--valid-lengths "$length") ;;
        *) flags+=(--valid-lengths "$length,$((4 * length))") ;;
    esac
    [[ ${precision:-fp32} == fp32 ]] || flags+=("--$precision")
    flags+=(${more_flags[@]+"${more_flags[@]}"})
    printf '%q ' "${launcher[@]}" "${flags[@]}" && echo
    [[ -z $dry_run ]] || return 0
    if ((visible_gpus && gpus > visible_gpus)) && [[ " ${flags[*]} " != *" --cpu "* ]]; then
        fail "--gpus $gpus is more than this node's $visible_gpus; lower it"
    fi
    [[ -z $check || -n $time ]] || exec alibi-lm doctor --train "${flags[@]}"
    ((gpus * nodes == 1)) || keep_kernels_on_this_node
    [[ -z $time ]] || exec "${timer[@]}" doctor --time "$time" --train "${flags[@]}"
    ((gpus * nodes > 1)) || exec fairseq-train "${flags[@]}"
    supervise "${launcher[@]}" "${flags[@]}"
}

# Triton's cache is in the home folder, where all ranks of all nodes would compile the same files at once.
keep_kernels_on_this_node() {
    local cache=${TMPDIR:-/tmp}/alibi-triton-$UID
    [[ -z ${TRITON_CACHE_DIR:-} ]] || return 0
    mkdir -m 700 "$cache" 2> /dev/null || true
    if [[ -O $cache && ! -L $cache ]]; then export TRITON_CACHE_DIR=$cache; fi
}

# Sends SIGTERM and SIGUSR1 straight to the trainers. torchrun dies of the second, and allows 30 seconds after the first.
supervise() {
    (trap '' USR1 && exec "$@") &
    local agent=$! status=0 stopped=''
    trap 'stopped=143; pkill -TERM -P $agent || kill $agent' TERM
    trap 'stopped=138; pkill -TERM -P $agent || kill $agent' USR1
    trap 'stopped=130; pkill -TERM -P $agent || kill $agent' INT
    until wait $agent; do
        status=$?
        kill -0 $agent 2> /dev/null || break
        status=0
    done
    exit "${stopped:-$status}"
}

# Takes a corpus's name, the words in its dictionary if known, how it was scored, and "length:position:perplexity" entries.
expect_from_paper() {
    local corpus=$1 words=$2 how=$3 dictionary=${folders[0]%%:*}/dict.txt entry
    if [[ -n $words && -f $dictionary ]] && (($(wc -l < "$dictionary") != words)); then
        echo "The paper's figures are for $corpus, and this corpus has another dictionary, so none applies."
        return
    fi
    for entry in "${@:4}"; do
        if [[ $entry == "$length:$position:"* ]]; then
            echo "On $corpus, the paper's validation perplexity for this method and length is ${entry##*:} ($how)."
            return
        fi
    done
    echo "The paper has no figure for $position trained at $length."
}
