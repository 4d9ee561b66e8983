/* Runs a command under a seccomp filter that fails one system call: `denying NUMBER ERRNO COMMAND...`. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include "truth.h"

int main(int count, char **arguments) {
    CHECK(count > 3);
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, atoi(arguments[1]), 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | atoi(arguments[2])),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    return execvp(arguments[3], arguments + 3);
}
