#!/usr/bin/env bash
# Run environments x algorithms x trajectory counts x seeds, one single-threaded job per core.
# Arguments are passed to every script.
#
#   ALGOS="bc gail my_script" ENV_ID="CartPole-v1 Hopper-v4=demos/hopper.pkl" N_TRAJ="5 all" SEEDS="1 2 3" \
#     OUT=runs/grid JOBS=2 ./run_grid.sh --eval-episodes 20
#
# Repeat the command to resume. --cuda gives each job one GPU. SLURM=1 submits the grid as Slurm job arrays.
export ALGOS="${ALGOS:-bc bco gail gaifo airl sqil}" N_TRAJ="${N_TRAJ:-5 10 20 50 100}" SEEDS="${SEEDS:-1 2 3}"
export ENV_ID="${ENV_ID:-HalfCheetah-v4}" OUT="${OUT:-runs/grid}" PYTHON="${PYTHON:-python}"
export LEANIL_DIR="${LEANIL_DIR:-$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)}" # Slurm runs a copy of this file.
ARRAY_SIZE="${ARRAY_SIZE:-1000}" # By default, Slurm rejects an array index above 1000.
[[ $OUT != -* ]] || OUT="./$OUT"
set -f # The lists are split into words, but never expanded as globs.

exit_with_error() {
  echo "$1" >&2
  exit 2
}

# Sets the array `words` to the distinct words of $1. A backslash escapes a space.
split_list() {
  local word all_words seen=$'\n'
  # shellcheck disable=SC2162
  read -d '' -a all_words <<<"$1"
  words=()
  for word in "${all_words[@]}"; do
    [[ $seen == *$'\n'"$word"$'\n'* ]] || words+=("$word")
    seen+="$word"$'\n'
  done
}

# Sets `script` to the path of algorithm $1, preferring the working directory, and `script_stem` to its name.
find_script() {
  script="${1%.py}.py"
  [[ $script == /* ]] || script="$PWD/$script"
  [ -f "$script" ] || script="$LEANIL_DIR/${1%.py}.py"
  script_stem="${script##*/}"
  script_stem="${script_stem%.py}"
}

# Runs the job with index $1, in which the seed changes slowest. The other arguments are passed to the script.
# The script decides whether its run is finished: it compares the flags, code and input files with the recorded ones.
run_job() {
  local index="$1" environment count seed env_id bundled_demos
  shift
  find_script "${algos[index % ${#algos[@]}]}"
  index=$((index / ${#algos[@]}))
  count="${counts[index % ${#counts[@]}]}"
  index=$((index / ${#counts[@]}))
  environment="${environments[index % ${#environments[@]}]}"
  seed="${seeds[index / ${#environments[@]}]}"
  env_id="${environment%%=*}"
  [[ $environment != *=* ]] || set -- --demos "${environment#*=}" "$@"

  run_name="${env_id//[^[:alnum:]._-]/-}__${script_stem}__n${count}__s$seed"
  # Different arguments get different directories, so variants can share one OUT.
  [ $# -eq 0 ] || run_name+="__$(printf '%s\n' "$@" | cksum | cut -d ' ' -f 1)"

  local flags=(--env-id "$env_id")
  [ "$count" = all ] || flags+=(--n-traj "$count")
  flags+=(--seed "$seed" --threads 1 --no-cuda --run-dir="$OUT/$run_name")
  # A script looks for experts/ beside itself, so a copy in another directory needs the bundled file's path.
  bundled_demos="$LEANIL_DIR/experts/$env_id.pkl"
  if [[ $environment != *=* && -f $bundled_demos && ! -f ${script%/*}/experts/$env_id.pkl ]]; then
    flags+=(--demos "$bundled_demos")
  fi
  OMP_NUM_THREADS=1 "$PYTHON" "$script" "${flags[@]}" "$@" >>"$OUT/logs/$run_name.log" 2>&1
}

check_settings() {
  local word stems=" "
  [[ ${JOBS:-1} =~ ^[1-9][0-9]*$ ]] || exit_with_error "JOBS must be a positive integer, not '$JOBS'."
  [[ $ARRAY_SIZE =~ ^[1-9][0-9]*$ ]] || exit_with_error "ARRAY_SIZE must be a positive integer, not '$ARRAY_SIZE'."
  [ "$job_count" -gt 0 ] || exit_with_error "ALGOS, ENV_ID, N_TRAJ and SEEDS each need at least one value."
  for word in "${counts[@]}"; do
    [[ $word =~ ^([0-9]+|all)$ ]] || exit_with_error "N_TRAJ takes integers or 'all', separated by spaces, not '$word'."
  done
  for word in "${seeds[@]}"; do
    [[ $word =~ ^[0-9]+$ ]] || exit_with_error "SEEDS takes integers separated by spaces, not '$word'."
  done
  for word in "${environments[@]}"; do
    [[ $word != *=* || -e ${word#*=} ]] || exit_with_error "ENV_ID contains '$word', but ${word#*=} does not exist."
  done
  for word in "${algos[@]}"; do
    find_script "$word"
    [ -f "$script" ] || exit_with_error "ALGOS contains '$word', but ${word%.py}.py is not in $PWD or $LEANIL_DIR."
    [[ $stems != *" $script_stem "* ]] || exit_with_error "ALGOS contains two scripts named $script_stem.py. Rename one."
    stems+="$script_stem "
  done
}

# Sets `uses_cuda`, and rejects the flags that the grid sets.
parse_arguments() {
  local argument
  uses_cuda=false
  for argument in "$@"; do
    case "${argument%%=*}" in
      -h | --help)
        sed -n '2,8s/^# \{0,1\}//p' "$0"
        exit
        ;;
      --env[-_]id | --n[-_]traj | --seed | --run[-_]dir)
        exit_with_error "The grid sets $argument. Use ENV_ID, N_TRAJ, SEEDS or OUT."
        ;;
      --demos) [[ $ENV_ID != *=* ]] || exit_with_error "--demos would override the files in ENV_ID. Use only one." ;;
      --cuda) uses_cuda=true ;;
      --no[-_]cuda) uses_cuda=false ;;
    esac
  done
}

submit_arrays() {
  local first_index size options=(--job-name=leanil --cpus-per-task=1 --export=ALL)
  command -v sbatch >/dev/null || exit_with_error "SLURM=1 needs sbatch, which is not on the PATH."
  options+=(--output="${OUT//\%/%%}/logs/slurm-%A_%a.out")
  if $uses_cuda; then options+=(--gres="${SBATCH_GRES:-gpu:1}"); fi
  for ((first_index = 0; first_index < job_count; first_index += ARRAY_SIZE)); do
    size=$((job_count - first_index < ARRAY_SIZE ? job_count - first_index : ARRAY_SIZE))
    LEANIL_FIRST_INDEX=$first_index sbatch "${options[@]}" --array="0-$((size - 1))" "$0" "$@" ||
      exit_with_error "sbatch rejected an array of $size jobs. Lower ARRAY_SIZE, or wait for earlier arrays to finish."
  done
}

count_cores() (
  unset OMP_NUM_THREADS OMP_THREAD_LIMIT # nproc would report these instead.
  nproc 2>/dev/null || getconf _NPROCESSORS_ONLN
)

list_gpus() {
  if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    echo "${CUDA_VISIBLE_DEVICES//,/ }"
  else
    nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null | grep -x '[0-9]*'
  fi
}

# Reads "STATUS RUN_NAME" lines from the workers. Fails unless every job has succeeded.
report_progress() {
  local status run_name done_count=0 failed_logs=()
  while read -r status run_name; do
    done_count=$((done_count + 1))
    echo "[$done_count/$job_count] $run_name $status"
    [ "$status" = finished ] || failed_logs+=("$OUT/logs/$run_name.log")
  done
  [ "${#failed_logs[@]}" -eq 0 ] || printf 'Failed: %s\n' "${failed_logs[@]}" >&2
  [ "${#failed_logs[@]}" -eq 0 ] && [ "$done_count" -eq "$job_count" ]
}

stop_pool() {
  trap '' INT TERM HUP
  kill -TERM -- "-$pool_pid" 2>/dev/null
  wait "$pool_pid" 2>/dev/null
  echo "Stopped. Repeat the command to resume."
  exit "$1"
}

run_pool() {
  local gpus=() options=(-n 1)
  if $uses_cuda; then read -r -d '' -a gpus <<<"$(list_gpus)"; fi
  if [ "${#gpus[@]}" -gt 0 ]; then
    options+=(-P "${JOBS:-${#gpus[@]}}" --process-slot-var=LEANIL_SLOT)
  else
    if $uses_cuda; then echo "--cuda was given, but CUDA_VISIBLE_DEVICES and nvidia-smi list no GPU." >&2; fi
    options+=(-P "${JOBS:-$(count_cores)}")
  fi
  set -m # The pool gets its own process group, so one signal reaches every job.
  (
    set +m
    seq -f %.0f 0 $((job_count - 1)) |
      LEANIL_WORKER=1 LEANIL_GPUS="${gpus[*]}" xargs "${options[@]}" "$BASH" -- "$0" "$@" |
      report_progress
  ) &
  pool_pid=$!
  set +m
  trap 'stop_pool 130' INT
  trap 'stop_pool 143' TERM HUP
  wait "$pool_pid"
}

# xargs appends the job's index to the arguments. A failed job exits 0 here, because some statuses would stop xargs.
run_worker() {
  local gpus status=finished
  read -r -a gpus <<<"$LEANIL_GPUS"
  [ "${#gpus[@]}" -eq 0 ] || export CUDA_VISIBLE_DEVICES="${gpus[LEANIL_SLOT % ${#gpus[@]}]}"
  run_job "${!#}" "${@:1:$#-1}" || status=FAILED
  echo "$status $run_name"
}

split_list "$ALGOS" && algos=("${words[@]}")
split_list "$N_TRAJ" && counts=("${words[@]}")
split_list "$ENV_ID" && environments=("${words[@]}")
split_list "$SEEDS" && seeds=("${words[@]}")
job_count=$((${#algos[@]} * ${#counts[@]} * ${#environments[@]} * ${#seeds[@]}))

if [ -n "${LEANIL_WORKER:-}" ]; then
  run_worker "$@"
elif [ -n "${LEANIL_FIRST_INDEX:-}" ]; then
  run_job $((LEANIL_FIRST_INDEX + SLURM_ARRAY_TASK_ID)) "$@"
else
  parse_arguments "$@"
  check_settings
  mkdir -p "$OUT/logs" || exit
  echo "$job_count runs. Logs: $OUT/logs"
  if [ "${SLURM:-0}" = 1 ]; then submit_arrays "$@"; else run_pool "$@"; fi
fi
