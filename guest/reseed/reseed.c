/* A Node addon that has OpenSSL take fresh entropy from the kernel, each time that it is loaded.
 *
 * Node has no call for that. Every thread's generator follows the one that is seeded here.
 * The addon uses no C library, so it loads into any Node, which supplies the one symbol. */
void RAND_seed(const void *extra, int size);

void *napi_register_module_v1(void *env, void *exports) {
    RAND_seed(&env, sizeof env);
    return exports;
}
