/* The program that git runs in place of ssh. It asks the room's proxy to run the host's ssh, so that no
 * key enters the room. sandroom/network/git_ssh.py is the other end, and makes every decision.
 *
 * The request is "SSH /ARGUMENT/ARGUMENT... HTTP/1.1", with each argument in hexadecimal. */
#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROXY_PORT = 31280, FAILED = 255, STATUS_END = sizeof "HTTP/1.1 200" };

static int connect_to_proxy(void) {
    struct sockaddr_in address = {AF_INET, htons(PROXY_PORT), {htonl(INADDR_LOOPBACK)}, {0}};
    int proxy = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return connect(proxy, (struct sockaddr *)&address, sizeof address) ? -1 : proxy;
}

static void send_request(int proxy, char **arguments) {
    FILE *request = fdopen(dup(proxy), "w");
    const char *protocol = getenv("GIT_PROTOCOL");
    if (!request) return;
    fputs("SSH ", request);
    for (; *arguments; arguments++) {
        fputc('/', request);
        for (const char *byte = *arguments; *byte; byte++) fprintf(request, "%02hhx", *byte);
    }
    fprintf(request, " HTTP/1.1\r\nGit-Protocol: %s\r\n\r\n", protocol ? protocol : "");
    fclose(request);
}

/* Reads the answer's head and not a byte more, and leaves its first line in `status`. */
static void read_status(int proxy, char *status, size_t size) {
    for (size_t used = 0; used < size - 1 && !strstr(status, "\r\n\r\n"); used++)
        if (read(proxy, status + used, 1) != 1) break;
    status[strcspn(status, "\r")] = 0;
}

/* Returns 0 at the end of the input, and -1 after an error. */
static int copy(int from, int to) {
    static char buffer[1 << 16];
    for (ssize_t size; (size = read(from, buffer, sizeof buffer));) {
        for (ssize_t done = 0, written; done < size; done += written)
            if ((written = write(to, buffer + done, size - done)) < 0) return -1;
        if (size < 0) return -1;
    }
    return 0;
}

static int relay(int proxy) {
    pid_t sender = fork();
    if (!sender) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        copy(STDIN_FILENO, proxy);
        _exit(shutdown(proxy, SHUT_WR));
    }
    return sender < 0 || copy(proxy, STDOUT_FILENO) ? FAILED : 0;
}

static int run_own_ssh(char **argv) {
    int status;
    pid_t child = fork();
    if (!child) {
        argv[0] = "ssh";
        execvp(argv[0], argv);
        fprintf(stderr, "cannot run ssh: %s\n", strerror(errno));
        _exit(FAILED);
    }
    return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : FAILED;
}

int main(int argc, char **argv) {
    static char status[8192];
    int proxy = argc > 1 ? connect_to_proxy() : -1;
    if (proxy < 0) return run_own_ssh(argv);
    send_request(proxy, argv + 1);
    read_status(proxy, status, sizeof status);
    if (!strncmp(status, "HTTP/1.1 200 ", STATUS_END)) return relay(proxy);
    close(proxy);
    /* 421 says that no login is lent for this, but that the room's own ssh may get through. */
    int code = strncmp(status, "HTTP/1.1 421 ", STATUS_END) ? FAILED : run_own_ssh(argv);
    if (code == FAILED) fprintf(stderr, "%s\n", *status ? status + STATUS_END : "Sandroom: the proxy hung up.");
    return code;
}
