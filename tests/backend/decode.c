/* A small llama.cpp program: decode TOKENS [MODEL OUT]...
   It reads the int32 tokens as a prompt, then as a few short steps. For each model that runs, OUT
   gets the last logits of every step and then the mean loss, as float32. Variables choose the rest. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "llama.h"

static llama_token tokens[8192];
static int count, calls_until_cancelled;

/* These lie where a Python executable expects its own, and must come through unharmed. */
static __thread volatile long locals[8] = {1, 2, 3, 4, 5, 6, 7, 8};

static void quiet(enum ggml_log_level level, const char *text, void *data) {
    if (getenv("VERBOSE")) fputs(text, stderr);
}
static bool is_cancelled(void *data) { return --calls_until_cancelled == 0; }

static double loss_of(const float *logits, int vocabulary, int token) {
    double sum = 0;
    for (int i = 0; i < vocabulary; i++) sum += expf(logits[i] - logits[token]);
    return log(sum);
}

static int decode(const char *path, const char *out) {
    struct llama_model_params loading = llama_model_default_params();
    struct llama_model_tensor_buft_override experts_on_cpu[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {0}};
    loading.n_gpu_layers = getenv("GPU") ? 99 : 0;
    if (getenv("GPU")) loading.tensor_buft_overrides = experts_on_cpu;
#if API == 2
    loading.use_mmap = !getenv("NO_MMAP");
#else
    if (getenv("NO_MMAP")) loading.load_mode = LLAMA_LOAD_MODE_NONE;
#endif
    struct llama_model *model = llama_model_load_from_file(path, loading);
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = count < 256 ? 256 : count;
    settings.n_threads = settings.n_threads_batch = getenv("THREADS") ? atoi(getenv("THREADS")) : 1;
    if (getenv("CANCEL")) calls_until_cancelled = atoi(getenv("CANCEL")), settings.abort_callback = is_cancelled;
    struct llama_context *context = model ? llama_init_from_model(model, settings) : NULL;
    if (!context) return 1;
    if (getenv("LORA")) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, getenv("LORA"));
        float scale = 1;
        if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
    }
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)), steps = 0;
    float *results = malloc((32 * vocabulary + 1) * sizeof(float)), *logits = NULL;
    struct llama_batch batch = llama_batch_init(512, 0, 1);
    double loss = 0;
    for (int done = 0; done < count;) {
        int left = count - done;
        batch.n_tokens = left > 512 + 6 ? 512 : left > 6 ? left - 6 : left > 2 ? left - 2 : 1;
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.token[i] = tokens[done + i], batch.pos[i] = done + i, batch.logits[i] = true;
            batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0;
        }
        int status = llama_decode(context, batch);
        if (status == 2) { fputs("cancelled\n", stderr); continue; }
        if (status) return 1;
        for (int i = 0; i < batch.n_tokens; i++) {
            if (!(logits = llama_get_logits_ith(context, i))) return 1;
            if (++done < count) loss += loss_of(logits, vocabulary, tokens[done]);
        }
        for (int i = 0; i < vocabulary; i++) results[steps * vocabulary + i] = logits[i];
        steps++;
    }
    results[steps * vocabulary] = loss / (count - 1);
    FILE *file = fopen(out, "wb");
    fwrite(results, sizeof(float), steps * vocabulary + 1, file);
    fclose(file);
    llama_free(context);
    llama_model_free(model);
    return 0;
}

int main(int argc, char **argv) {
    count = fread(tokens, sizeof *tokens, 8192, fopen(argv[1], "rb"));
    llama_log_set(quiet, NULL);
    llama_backend_init();
    for (int i = 2; i < argc; i += 2) {
        /* A build aborts on some models that it does not know, so each may get its own process. */
        if (!getenv("ISOLATE")) decode(argv[i], argv[i + 1]);
        else if (fork()) wait(NULL);
        else exit(decode(argv[i], argv[i + 1]));
    }
    for (int i = 0; i < 8; i++)
        if (locals[i] != i + 1) return 1;
    return 0;
}
