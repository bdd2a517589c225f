/* The library that `moe-cpu exec` puts into a llama.cpp program. It starts Python there, and hands
   over to embedded.py. It links neither Python nor ggml, so it loads anywhere.
   interpreter.py sets the variables that it reads, and explains MOE_CPU_EXEC_IMAGE. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CALL(result, name, parameters) ((result(*) parameters)dlsym(python, #name))

static void *registry; /* set by Python once the backend is installed */

#if defined(__x86_64__) && defined(__GLIBC__)
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

static __thread char room[4096]; /* for the executable's thread-local variables */
static char fresh_locals[sizeof room];
static size_t locals_offset;

static char *locals(void) { return (char *)__builtin_thread_pointer() - locals_offset; }
static void put_hosts_aside(char *hosts) {
    memcpy(hosts, locals(), locals_offset);
    memcpy(locals(), fresh_locals, locals_offset);
}

/* Python's code may run on a thread of the host's only inside this, or between the next two. */
static void enter_python(void (*call)(void *), void *argument) {
    char hosts[sizeof room];
    put_hosts_aside(hosts);
    call(argument);
    memcpy(locals(), hosts, locals_offset);
}
static char hosts_at_exit[sizeof room];
static void before_pythons_exit_handlers(void) { put_hosts_aside(hosts_at_exit); }
static void after_pythons_exit_handlers(void) { memcpy(locals(), hosts_at_exit, locals_offset); }

static void *open_executable(const char *path, const char *image) {
    size_t size, flags_at, flags, locals_at, locals_size;
    char name[32], *thread = __builtin_thread_pointer();
    struct link_map *map;
    sscanf(image, "%zu %zu %zu %zu %zu %zu", &size, &flags_at, &flags, &locals_at, &locals_size, &locals_offset);
    if (locals_offset > sizeof room) return NULL;
    if ((size_t)(thread - room) < locals_offset || thread - room > 1 << 20) return NULL; /* not preloaded */
    int source = open(path, O_RDONLY | O_CLOEXEC), copy = memfd_create("python", MFD_CLOEXEC);
    int copied = sendfile(copy, source, NULL, size) == (ssize_t)size && pwrite(copy, &flags, 8, flags_at) == 8;
    close(source);
    snprintf(name, sizeof name, "/proc/self/fd/%d", copy);
    atexit(after_pythons_exit_handlers);
    void *python = copied ? dlopen(name, RTLD_NOW | RTLD_GLOBAL) : NULL;
    atexit(before_pythons_exit_handlers);
    if (!python || dlinfo(python, RTLD_DI_LINKMAP, &map)) return NULL;
    memcpy(fresh_locals, (char *)map->l_addr + locals_at, locals_size);
    memcpy(locals(), fresh_locals, locals_offset);
    return python;
}
#else
#define open_executable(path, image) NULL
#define enter_python NULL
#endif

static void *run_python(void *caller) {
    const char *path = getenv("MOE_CPU_EXEC_LIBRARY"), *image = getenv("MOE_CPU_EXEC_IMAGE");
    void *python = *image ? open_executable(path, image) : dlopen(path, RTLD_NOW | RTLD_GLOBAL), *config = NULL;
    char call[96];
    if (python && (config = CALL(void *, PyInitConfig_Create, (void))())) {
        CALL(int, PyInitConfig_SetInt, (void *, const char *, int64_t))(config, "utf8_mode", 1);
        CALL(int, PyInitConfig_SetStr, (void *, const char *, const char *))(config, "executable", getenv("MOE_CPU_EXEC_PYTHON"));
    }
    if (!config || CALL(int, Py_InitializeFromInitConfig, (void *))(config)) {
        fprintf(stderr, "moe_cpu: not active, so llama.cpp runs unchanged: Python did not start from %s\n", path);
        return NULL;
    }
    snprintf(call, sizeof call, "start(%zu, %zu, %zu)", (size_t)caller, (size_t)&registry, *image ? (size_t)enter_python : 0);
    if (!CALL(int, PyRun_SimpleString, (const char *))(getenv("MOE_CPU_EXEC_SOURCE")))
        CALL(int, PyRun_SimpleString, (const char *))(call);
    return CALL(void *, PyEval_SaveThread, (void))();
}

/* `caller` is an address in a library that links ggml. */
static int install(void *caller) {
    static int has_run;
    struct sigaction interrupt; /* importing `signal` would take Ctrl-C from the program */
    pthread_t thread;
    pthread_attr_t attributes;
    if (has_run++ || !getenv("MOE_CPU_EXEC_MARKER")) return registry != NULL;
    unlink(getenv("MOE_CPU_EXEC_MARKER"));
    if (dlsym(RTLD_DEFAULT, "Py_IsInitialized")) {
        fputs("moe_cpu: not active: this program has a Python of its own, so call register() in it\n", stderr);
        return 0;
    }
    sigaction(SIGINT, NULL, &interrupt);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    if (!pthread_create(&thread, &attributes, run_python, caller)) pthread_join(thread, NULL);
    sigaction(SIGINT, &interrupt, NULL);
    return registry != NULL;
}

/* One way in is GGML_BACKEND_PATH. ggml goes on without us if the score is zero. */
int ggml_backend_score(void) { return install(__builtin_return_address(0)); }
void *ggml_backend_init(void) { return registry; }

/* A build that links its CPU backend does not read that variable, so we are preloaded as well. */
void llama_backend_init(void) {
    void (*original)(void) = dlsym(RTLD_NEXT, "llama_backend_init");
    Dl_info caller;
    if (!original && dladdr(__builtin_return_address(0), &caller)) /* a plug-in that links llama.cpp */
        original = dlsym(dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "llama_backend_init");
    if (!original || original == llama_backend_init) return;
    original();
    install(original);
}
