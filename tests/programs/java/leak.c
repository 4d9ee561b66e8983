/* The native half of Leaks.java. */
#include <jni.h>

#include "../truth.h"

SITE void forget_block(int bytes) { keep(malloc(bytes)); }

SITE void call_java(JNIEnv *jni, jclass class) {
    (*jni)->CallStaticVoidMethod(jni, class, (*jni)->GetStaticMethodID(jni, class, "calledBack", "()V"));
}

JNIEXPORT void Java_app_Leaks_leak(JNIEnv *jni, jclass class, jint bytes) { (void)jni, (void)class, forget_block(bytes); }

JNIEXPORT void Java_app_Leaks_callBack(JNIEnv *jni, jclass class) { call_java(jni, class); }
