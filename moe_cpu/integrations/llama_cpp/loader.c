/* The library that GGML_BACKEND_PATH names. It starts Python inside a llama.cpp program, and
   hands over to `embedded.py`. It links neither Python nor ggml, so it loads anywhere. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CALL(result, name, parameters) ((result(*) parameters)dlsym(python, #name))

static void *registry; /* set by Python once the backend is installed */

static int start_python(void *python, const char *executable) {
    void *config = CALL(void *, PyInitConfig_Create, (void))();
    CALL(int, PyInitConfig_SetInt, (void *, const char *, int64_t))(config, "utf8_mode", 1);
    CALL(int, PyInitConfig_SetStr, (void *, const char *, const char *))(config, "executable", executable);
    return CALL(int, Py_InitializeFromInitConfig, (void *))(config) == 0;
}

/* ggml calls this first, and goes on without us if it gets zero. */
int ggml_backend_score(void) {
    const char *library = getenv("MOE_CPU_EXEC_LIBPYTHON"), *executable = getenv("MOE_CPU_EXEC_PYTHON");
    const char *source = getenv("MOE_CPU_EXEC_SOURCE"), *marker = getenv("MOE_CPU_EXEC_MARKER");
    struct sigaction interrupt; /* importing `signal` would take Ctrl-C from the program */
    char call[96];
    if (registry || !library || !executable || !source || !marker) return registry != NULL;
    unlink(marker);
    if (dlsym(RTLD_DEFAULT, "Py_IsInitialized")) {
        fputs("moe_cpu: not active: this program has its own Python; call register() in it\n", stderr);
        return 0;
    }
    sigaction(SIGINT, NULL, &interrupt);
    void *python = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
    if (!python || !start_python(python, executable)) {
        fprintf(stderr, "moe_cpu: not active: Python did not start from %s\n", library);
        return 0;
    }
    snprintf(call, sizeof call, "start(%zu, %zu)", (size_t)__builtin_return_address(0), (size_t)&registry);
    if (CALL(int, PyRun_SimpleString, (const char *))(source) == 0) CALL(int, PyRun_SimpleString, (const char *))(call);
    CALL(void *, PyEval_SaveThread, (void))();
    sigaction(SIGINT, &interrupt, NULL);
    return registry != NULL;
}

void *ggml_backend_init(void) { return registry; }
